"""Draws KL divergence against size, from the results of `benchmarks.lowbit_quality`."""

from pathlib import Path

_STYLES = {"lmkin": ("#1f6f8b", "o", "lmkin --size"), "llama.cpp": ("#555555", "s", "llama-quantize --imatrix")}


def draw(results: dict[str, dict[str, dict[str, float]]], model: str, target: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.4), layout="constrained")
    axes = figure.subplots()
    for side, (colour, marker, label) in _STYLES.items():
        points = {name: (row["megabytes"], row["kl"]) for name, row in results.get(side, {}).items()}
        axes.plot(*zip(*sorted(points.values()), strict=True), color=colour, marker=marker, label=label)
        for name, point in points.items() if side == "llama.cpp" else ():
            axes.annotate(name, point, xytext=(7, 4), textcoords="offset points", fontsize=8)
    axes.set(title=f"{model}: lower is better", xlabel="MB", ylabel="KL from the float model", yscale="log")
    axes.margins(0.12, 0.08)
    low, high = axes.get_ylim()
    ticks = [tick for tick in (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3) if low <= tick <= high]
    axes.set_yticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "lmkin"}):
        figure.savefig(target, metadata={"Date": None, "Creator": None} if target.suffix == ".svg" else None)

"""Draws docs/performance.svg from the table against llama.cpp in docs/performance.md.

python -m benchmarks.chart
"""

from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"


def table_rows():
    section = (DOCS / "performance.md").read_text().partition("### Against llama.cpp")[2]
    table = next(block for block in section.split("\n\n") if block.startswith("|"))
    return [[cell.strip(" `") for cell in line.strip("|").split("|")] for line in table.splitlines()[2:]]


def draw():
    rows, figure = table_rows(), Figure(figsize=(9, 3.4), layout="constrained")
    for axes, (title, column) in zip(figure.subplots(1, 2, sharey=True), (("Prefill", 1), ("Decode", 4)), strict=True):
        for side, (label, colour) in enumerate((("lmkin", "#1f6f8b"), ("llama.cpp", "#b0b0b0"))):
            places = [place + 0.4 * side - 0.2 for place in range(len(rows))]
            bars = axes.barh(places, [float(row[column + side]) for row in rows], 0.4, label=label, color=colour)
            axes.bar_label(bars, [row[column + side] for row in rows], padding=3, fontsize=8)
        axes.set(title=f"{title}, tokens a second", xticks=[], ylim=(len(rows) - 0.5, -0.5), xmargin=0.1)
        axes.set_yticks(range(len(rows)), [row[0] for row in rows])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle("A 1.1B Llama shape on two threads")
    return figure


if __name__ == "__main__":
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "lmkin"})
    draw().savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})

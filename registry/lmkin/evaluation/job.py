"""`evaluate`: check what can be checked cheaply, plan how the models will run, and measure."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from lmkin.errors import UsageError
from lmkin.flags import Flag
from lmkin.host.resolve import Location

if TYPE_CHECKING:
    from lmkin.evaluation.scoring import Evaluation


def evaluate(
    model: Location,
    data: Location,
    *,
    adapter: Annotated[Location | None, Flag("An adapter's folder or hub id.", metavar="DIR")] = None,
    low_bit: Annotated[str | None, Flag("Quantise MODEL to this type first.", metavar="TYPE")] = None,
    reference: Annotated[Location | None, Flag("Also measure how far MODEL is from this one.", metavar="MODEL")] = None,
    max_length: Annotated[
        int | None, Flag("The most tokens that the model sees at once.", unset="its context; 2048 of plain text")
    ] = None,
    dtype: Annotated[str | None, Flag("Of both models.", unset="what is fast on the device")] = None,
    encoding: Annotated[str | None, Flag("DATA's text encoding.", unset="UTF-8")] = None,
    columns: Annotated[str | Mapping[str, str] | None, Flag("Rename its columns.", metavar="THEIRS=OURS,...")] = None,
    model_dir: Location | None = None,
    hub: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> "Evaluation":
    """Measure how well `model` predicts `data`. Returns the dict that `lmkin eval --json` prints.

    `data` is plain text, or any file of examples that `tune` reads. Of a conversation, only the replies count.
    `reference` must have the same tokenizer, and gets neither `adapter` nor `low_bit`.
    """
    from lmkin.data.corpus import open_corpus
    from lmkin.evaluation.measuring import measure
    from lmkin.generation.plan import make_plan

    if max_length is not None and max_length < 2:
        raise UsageError(f"--max-length must be at least 2, not {max_length}.")
    corpus = open_corpus(data, encoding=encoding, columns=columns, splits=("test", "validation", "train"))
    shared: dict[str, Any] = {"dtype": dtype, "hub": hub, "trust_remote_code": trust_remote_code}
    plans = [make_plan(model, [adapter], low_bit=low_bit, model_dir=model_dir, revision=revision, **shared)]
    if reference is not None:
        plans.append(make_plan(plans[0].resolved if reference == model else reference, **shared))
    return measure(corpus, plans, max_length)

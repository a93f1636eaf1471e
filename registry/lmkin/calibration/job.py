"""What `quantize` and `export` share: calibrating for an output, within a size, and going on after a kill."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lmkin.calibration.budget import SizeLimit
from lmkin.calibration.journal import Workplace
from lmkin.calibration.model import Calibrated, load_calibrated
from lmkin.checkpoints.claim import remove
from lmkin.data.corpus import Corpus
from lmkin.gguf.header import gguf_parts
from lmkin.host.resolve import ResolvedModel
from lmkin.modeling.lowbit.saving import write_hollow
from lmkin.weights.block_formats import BlockFormat


@contextmanager
def calibrated_for(
    target: Path,
    resolved: ResolvedModel,
    form: BlockFormat | None,
    corpus: Corpus | None,
    size: int | None,
    size_from: Callable[[Path], int],
    max_shard_size: int | str = "2GB",
    **options: Any,
) -> Iterator[Calibrated]:
    """Until the block has written `target`, the work stays on disk.

    `size_from` tells what `target` would take, from a low-bit folder whose weights are only holes.
    """
    files = gguf_parts(resolved.gguf) if resolved.gguf else sorted(resolved.folder.iterdir())
    files += [corpus.path, *sorted(corpus.path.glob("*"))] if corpus else []
    settings = [form and form.name, size, max_shard_size, options, getattr(corpus, "encoding", None)]
    with Workplace(target, files, [resolved.config, resolved.model_type, *settings]) as workplace:
        with workplace.open() as (journal, scratch):

            def size_of(model: Any) -> int:
                remove(folder := scratch / "hollow")
                write_hollow(model, folder, max_shard_size)
                return size_from(folder)

            limit = SizeLimit(size, size_of) if size else None
            calibrated = load_calibrated(resolved, form, corpus, limit=limit, journal=journal, **options)
        yield calibrated

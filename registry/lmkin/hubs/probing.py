"""A repository's files, found by asking for each usual name as transformers does, from a mirror that lists none."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lmkin.checkpoints.layout import GPTQ_SETTINGS, INDEX_SUFFIX, read_index
from lmkin.checkpoints.side_files import GENERATION_CONFIG, PROCESSOR_FILES, TEMPLATE_FILES, TOKENIZER_FILES
from lmkin.gguf.files import is_gguf_name, part_names
from lmkin.hubs.client import Listing
from lmkin.hubs.selection import Kind

_SIDE_FILES = (
    *(name for name in (*TOKENIZER_FILES, *TEMPLATE_FILES, *PROCESSOR_FILES) if "*" not in name),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "ice_text.model", "qwen.tiktoken", "LICENSE"),
    *(GENERATION_CONFIG, GPTQ_SETTINGS, "quant_config.json", "lmkin_adapter.json"),
)


def probed_listing(kind: Kind, size_of: Callable[[str], int | None], fetch: Callable[[str], Path]) -> Listing:
    """Empty if not even a config is there. `size_of` gives `None` for a file that the hub does not have."""

    def present(names: Iterable[str]) -> Listing:
        wanted = sorted(set(names))
        with ThreadPoolExecutor(8) as pool:
            return {
                name: size for name, size in zip(wanted, pool.map(size_of, wanted), strict=True) if size is not None
            }

    if kind.gguf:
        return present(part_names(kind.gguf)) if is_gguf_name(kind.gguf) else {}
    if not (listing := present(kind.configs)):
        return {}
    listing |= present((*_SIDE_FILES, *(name + end for name in kind.weights for end in ("", INDEX_SUFFIX))))
    if name := next((name + INDEX_SUFFIX for name in kind.weights if name + INDEX_SUFFIX in listing), None):
        index = fetch(name)
        listing |= present(shard.relative_to(index.parent).as_posix() for shard in read_index(index).values())
    return listing

"""torch 2.13, transformers 5.27 and accelerate 1.16 tell a lack of memory from other errors only by their wording."""

import os

from lmkin.errors import LmkinError

_WORDINGS = (
    "out of memory",
    "can't allocate memory",
    "cannot allocate memory",
    "not enough memory",
    "had weights offloaded to the disk",
    "offload the whole model to the disk",
    "dispatched on the cpu or the disk",
    "need an `offload_dir`",
)


def ask_for_huge_pages() -> None:
    """torch 2.13 maps each large tensor afresh, a page fault for every 4 KiB, unless it finds this when it starts."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, LmkinError):
        return False
    is_worded = isinstance(error, RuntimeError | ValueError) and any(text in str(error).lower() for text in _WORDINGS)
    return is_worded or isinstance(error, MemoryError)

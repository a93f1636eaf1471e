"""torch 2.13, transformers 5.27 and accelerate 1.16 tell a lack of memory from other errors only by their wording."""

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


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, LmkinError):
        return False
    is_worded = isinstance(error, RuntimeError | ValueError) and any(text in str(error).lower() for text in _WORDINGS)
    return is_worded or isinstance(error, MemoryError)

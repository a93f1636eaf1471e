"""Progress bars. They go to standard error, and only if that is a terminal."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm import tqdm


def shows_bars() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def progress_bar(title: str, items: Iterable[Any] | None = None, **options: Any) -> "tqdm[Any]":
    """A bar that leaves no line behind. The options are tqdm's."""
    from tqdm import tqdm

    hidden = {} if shows_bars() else {"disable": True}
    return tqdm(items, title, **{"leave": False, **options, **hidden})


def byte_bar(title: str, total: int, **options: Any) -> "tqdm[Any]":
    return progress_bar(title, total=total, unit="B", unit_scale=True, **options)


@contextmanager
def transformers_bars() -> Iterator[None]:
    """Hold transformers' bars to the same rule within the block, and leave its settings as they were."""
    from transformers.utils.logging import set_tqdm_hook

    def make(factory: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        options = {**options, "leave": False, **({} if shows_bars() else {"disable": True})}
        return previous(factory, arguments, options) if previous else factory(*arguments, **options)

    previous = set_tqdm_hook(make)
    try:
        yield
    finally:
        set_tqdm_hook(previous)

"""What huggingface_hub 2.8 does by itself only when the main thread is the one that downloads."""

from contextlib import suppress
from pathlib import Path

import psutil


def abandon_downloads() -> None:
    """Stop Xet's transfers, and remove this process's unfinished files, which the client never resumes."""
    with suppress(ImportError):
        from huggingface_hub.utils._xet import abort_xet_session

        abort_xet_session()
    with suppress(psutil.Error, OSError):
        for path in (Path(file.path) for file in psutil.Process().open_files()):
            if path.suffix == ".incomplete" and path.parent.name == "blobs":
                path.unlink(missing_ok=True)

"""Whether to ask torch for a GPU at all, since importing it takes seconds."""

import sys
from importlib.metadata import entry_points, version
from pathlib import Path

_DEVICE_FILES = ("/dev/nvidiactl", "/dev/nvmap", "/dev/kfd", "/dev/dxg")  # NVIDIA, its Jetsons, AMD, and any under WSL.


def may_have_accelerator() -> bool:
    """False only where torch could not find one."""
    if "torch" in sys.modules or sys.platform != "linux" or entry_points(group="torch.backends"):
        return True
    build = version("torch").partition("+")[2]
    return build == "xpu" or (build != "cpu" and any(Path(file).exists() for file in _DEVICE_FILES))

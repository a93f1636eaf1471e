"""Builds the low-bit kernels. Everything else about the package is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

SOURCES = Path("registry/lmkin/engine/csrc")


class BuildKernels(build_ext):
    """Tries OpenMP first: Apple's compiler does not have it, and gets the kernels' own pool of threads."""

    def build_extension(self, ext: Extension) -> None:
        compile_args = ext.extra_compile_args
        try:
            ext.extra_compile_args, ext.extra_link_args = [*compile_args, "-fopenmp"], ["-fopenmp"]
            super().build_extension(ext)
        except CCompilerError:
            ext.extra_compile_args, ext.extra_link_args = [*compile_args, "-pthread"], ["-pthread"]
            super().build_extension(ext)


kernels = Extension(
    "lmkin.engine._kernels",
    sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
    depends=sorted(path.as_posix() for path in SOURCES.rglob("*.h")),
    extra_compile_args=["-std=gnu11", "-O3", "-g0", "-fno-math-errno", "-fvisibility=hidden"],
    libraries=["m"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    # Without a compiler the package still installs, and low-bit models run in torch.
    optional=True,
)

setup(
    ext_modules=[kernels],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)

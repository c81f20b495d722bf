"""Gives MLX's Linux CPU back end an optimised BLAS in place of the reference one that it bundles."""

import ctypes
import importlib.metadata
import os
import sys
from functools import cache
from pathlib import Path


@cache
def load_openblas() -> None:
    """Load OpenBLAS globally. MLX binds its matrix products at import, so call this first."""
    if sys.platform != "linux":
        return
    # Idle BLAS threads would spin, and slow MLX's own thread wherever the two share a core.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "10")
    for quadmath in _libraries("mlx-cpu", "libquadmath"):
        ctypes.CDLL(str(quadmath))
    for fortran in _libraries("mlx-cpu", "libgfortran"):
        _load_as(fortran, "libgfortran.so.5")
    ctypes.CDLL(str(_libraries("cmeel-openblas", "libopenblas.so")[0]), ctypes.RTLD_GLOBAL)


def _libraries(distribution: str, prefix: str) -> list[Path]:
    files = importlib.metadata.files(distribution) or []
    return [Path(file.locate()) for file in files if file.name.startswith(prefix)]


def _load_as(library: Path, soname: str) -> None:
    # OpenBLAS needs the Fortran runtime, which few systems have. MLX ships it, but under a hashed
    # name that the loader would not match, so an in-memory copy gets the usual name back.
    hashed = library.name.encode()
    image = library.read_bytes().replace(hashed, soname.encode().ljust(len(hashed), b"\0"))
    # The descriptor stays open: the loader knows libraries by path, and this one must stay unique.
    descriptor = ctypes.CDLL(None).memfd_create(soname.encode(), 0)  # `os` lacks it in portable builds.
    os.write(descriptor, image)
    ctypes.CDLL(f"/proc/self/fd/{descriptor}")

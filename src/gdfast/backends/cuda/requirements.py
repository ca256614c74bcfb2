"""The packages that the GPU needs, checked before Numba fails on them less clearly."""

from importlib import metadata

import numpy as np

INSTALL = 'in a clone of gdfast, pip install ".[cu12]", or ".[cu13]" for CUDA 13'


def check_packages() -> None:
    try:
        version = metadata.version("numba-cuda")
    except metadata.PackageNotFoundError:
        # Numba would import its own deprecated CUDA target in its place.
        raise ImportError(f"the GPU needs numba-cuda: {INSTALL}") from None
    if _release(version) <= (0, 30) and _release(np.__version__) >= (2, 5):
        raise ImportError(
            f"numba-cuda {version} cannot compile under NumPy {np.__version__}: "
            'pip install "numpy<2.5"'
        )


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))

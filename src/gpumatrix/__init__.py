"""Run multi-GPU tests as a matrix of nox sessions, with verdicts you can trust."""

import sys

from gpumatrix._released import TYPE_CHECKING, MovedModules, moved_module

__version__ = "0.1.0"

sys.meta_path.append(MovedModules())
if not TYPE_CHECKING:
    __getattr__ = moved_module

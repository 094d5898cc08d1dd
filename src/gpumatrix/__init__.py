"""Run multi-GPU tests as a matrix of nox sessions, with verdicts you can trust."""

import sys

from gpumatrix._released import MovedModules

__version__ = "0.1.0"

sys.meta_path.append(MovedModules())

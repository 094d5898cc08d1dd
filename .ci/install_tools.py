"""Installs the linters that PyPI does not have from their makers, from conda-forge, into the given folder."""

import sys
from pathlib import Path

from gpumatrix.environment.conda.toolchain import install_conda

folder = Path(sys.argv[1])
if not (folder / "bin/actionlint").exists():
    install_conda(["actionlint=1.7.12", "shellcheck=0.11.0"], folder, folder)

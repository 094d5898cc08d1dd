"""Lets an image's own, newer libcuda work over the host's older kernel driver, as the NVIDIA Container Toolkit does."""

from __future__ import annotations

import glob
import os

HOST_DRIVER = "GPUMATRIX_HOST_DRIVER"  # this variable has its version, where gpumatrix itself has mounted its libraries
FOLDERS = ("/usr/local/cuda/compat", "/usr/local/cuda/compat/lib.real")


def prefer_newer_driver() -> None:
    """Puts the image's libcuda first on the library path of our children, if it is of a later branch."""
    if not (of_host := os.environ.pop(HOST_DRIVER, "")):
        return
    for folder in FOLDERS:
        versions = [file.partition("libcuda.so.")[2] for file in glob.glob(f"{folder}/libcuda.so.[0-9]*.*")]
        if any(_branch(version) > _branch(of_host) for version in versions):
            os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("LD_LIBRARY_PATH")]))
            return


def _branch(version: str) -> int:
    return int(version.partition(".")[0])

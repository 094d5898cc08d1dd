"""Sets a pytest process up as upstream's Jenkins does, before the checkout's conftest imports anything."""

import ctypes
import json
import os
import shutil
import subprocess
from pathlib import Path

COMPAT_DRIVER = Path("/usr/local/cuda/compat/lib.real/libcuda.so.1")


def put_libraries_on_path(package: Path) -> None:
    """For the workers and servers that tests start. Without a GPU, the image's own driver library lets them import."""
    folders = [package / "libs"]
    if not os.environ.get("CUDA_VISIBLE_DEVICES") and COMPAT_DRIVER.exists():
        ctypes.CDLL(str(COMPAT_DRIVER))
        folders.append(COMPAT_DRIVER.parent)
    if present := [str(folder) for folder in folders if folder.is_dir()]:
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [*present, os.environ.get("LD_LIBRARY_PATH")]))


def restore_binaries(kept: Path, package: Path) -> None:
    """Undoes what an earlier cpp/ entry has compiled over precompiled binaries. Other entries may do so at once."""
    for original in kept.rglob("*.so"):
        binary = package / original.relative_to(kept)
        if not binary.exists() or binary.stat().st_mtime_ns != original.stat().st_mtime_ns:
            binary.parent.mkdir(parents=True, exist_ok=True)
            os.replace(shutil.copy2(original, f"{binary}.{os.urandom(4).hex()}"), binary)


def worker_count(by_gpu: str) -> int:
    """Looks up the exact name of the launch's GPU, as upstream does."""
    name = "CPU"
    if device := os.environ.get("CUDA_VISIBLE_DEVICES"):
        query = ["nvidia-smi", f"--id={device}", "--query-gpu=name", "--format=csv,noheader"]
        name = subprocess.run(query, stdout=subprocess.PIPE, text=True).stdout.strip()
    return int(json.loads(by_gpu).get(name, 1))

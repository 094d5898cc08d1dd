"""What a container needs of the host's NVIDIA driver. It knows no container engine."""

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpumatrix.errors import Unavailable
from gpumatrix.machine.gpus import Gpu, address, discover
from gpumatrix.runtime.base import Bind
from gpumatrix.supervisor.forward_compatibility import HOST_DRIVER

DIRECT = "their device nodes and the host's driver libraries"
DEVICES = Path("/dev")
MIG_MINORS = Path("/proc/driver/nvidia-caps/mig-minors")
# NVIDIA's images and ours have this folder on their library path.
LIBRARY_FOLDER = "/usr/local/nvidia/lib64"
# Where an engine uses NVIDIA's runtime or hook by default, many images would otherwise get every GPU from it.
NO_OTHERS = {"NVIDIA_VISIBLE_DEVICES": "void"}
# Every glibc searches one of these by itself, so the driver is found whatever a test does to LD_LIBRARY_PATH.
_SYSTEM_FOLDERS = ("/usr/lib", "/usr/lib64")
# The driver's libraries for computing and monitoring. Graphics and video are left out.
_LIBRARY = re.compile(
    r"lib(cuda|cudadebugger|nvidia-(ml|cfg|nscq|nvvm\d*|ptxjitcompiler|gpucomp|tileiras|fatbinaryloader|allocator"
    r"|compiler|opencl|pkcs11(-openssl3)?))\.so(\.[\d.]+)?"
)
_ESSENTIAL = ("libcuda.so.1", "libnvidia-ml.so.1")
_CACHE_ENTRY = re.compile(r"^\s+(\S+) \(([^)]*)\) => (.+)$", re.MULTILINE)
_ARCHITECTURES = {"x86_64": "x86-64", "aarch64": "AArch64"}  # as ldconfig spells them
_OTHER_WAYS = "install the NVIDIA Container Toolkit for Docker, or use --runtime host"


@dataclass(frozen=True)
class DirectAccess:
    """All that a container needs to use some GPUs, and no others."""

    devices: list[Path]
    binds: list[Bind]
    env: dict[str, str]


def direct_access(gpus: Sequence[Gpu]) -> DirectAccess:
    """Finds the devices and libraries for an engine that has neither the NVIDIA Container Toolkit nor CDI."""
    if not (DEVICES / "nvidia-uvm").exists() and shutil.which("nvidia-modprobe"):
        # The first CUDA program on a host does the same, but one in a container cannot.
        subprocess.run(["nvidia-modprobe", "--unified-memory", "--create-nvidia-device-file=0"], capture_output=True)
    own: list[Path] = []
    for gpu in gpus:
        if not (nodes := _own_nodes(gpu)):
            raise Unavailable(f"the driver names no device node for {gpu.uuid}; {_OTHER_WAYS}")
        own += nodes
    needed = [DEVICES / "nvidiactl", DEVICES / "nvidia-uvm", *own]
    if missing := [str(node) for node in needed if not node.exists()]:
        raise Unavailable(
            f"this host lacks {', '.join(missing)}; run `nvidia-smi && nvidia-modprobe -u -c=0` as root, "
            "or use --runtime host"
        )
    folders = (LIBRARY_FOLDER, *_SYSTEM_FOLDERS)
    version = discover().driver or ""
    binds = [Bind(file, f"{folder}/{name}") for name, file in _libraries(version).items() for folder in folders]
    if program := shutil.which("nvidia-smi"):
        binds.append(Bind(Path(program).resolve(), "/usr/bin/nvidia-smi", optional=True))
    is_for_desks = any("GeForce" in gpu.name for gpu in gpus)  # these refuse a libcuda that is newer than the driver
    return DirectAccess(_with_shared_nodes(own), binds, {} if is_for_desks else {HOST_DRIVER: version})


def device_nodes(gpus: Sequence[Gpu]) -> list[Path]:
    """Lists these GPUs' device nodes and those that all GPUs share, as far as they exist."""
    return _with_shared_nodes([node for gpu in gpus for node in _own_nodes(gpu)])


def library_path(of_image: str) -> str:
    """Adds the driver's folder after the image's own, since Triton looks for the driver on this path."""
    folders = [folder for folder in of_image.split(":") if folder]
    return ":".join(dict.fromkeys([*folders, LIBRARY_FOLDER]))


def _with_shared_nodes(own: list[Path]) -> list[Path]:
    shared = [DEVICES / name for name in ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools")]
    return [*(node for node in dict.fromkeys([*shared, *own]) if node.exists()), *transfer_nodes()]


def transfer_nodes() -> list[Path]:
    """Lists the device nodes of GDRCopy, and of the IMEX channels that NVLink between nodes needs."""
    return sorted([*DEVICES.glob("gdrdrv"), *DEVICES.glob("nvidia-caps-imex-channels/channel*")])


def _own_nodes(gpu: Gpu) -> list[Path]:
    """Lists a GPU's device nodes. A MIG instance is opened through its GPU's, and unlocked by two of its own."""
    if not (place := address(gpu)):
        return []
    whole = DEVICES / f"nvidia{place.minor}"
    if not place.instance:
        return [whole]
    gpu_instance = f"gpu{place.minor}/gi{place.instance[0]}"
    compute_instance = f"{gpu_instance}/ci{place.instance[1]}"
    try:
        table = dict(line.split() for line in MIG_MINORS.read_text().splitlines())
        minors = [table[f"{each}/access"] for each in (gpu_instance, compute_instance)]
    except (OSError, KeyError):
        return []
    return [whole, *(DEVICES / f"nvidia-caps/nvidia-cap{minor}" for minor in minors)]


def _libraries(version: str) -> dict[str, Path]:
    """Finds the driver's libraries, by the names that programs ask for."""
    found: dict[str, Path] = {}
    for name, path in _loader_cache():
        if not _LIBRARY.fullmatch(name):
            continue
        file = Path(path).resolve()
        # The cache may also hold stubs, and what is left of another driver.
        of_this_driver = file.name.endswith(f".so.{version}") or name.startswith("libnvidia-nvvm70")
        if of_this_driver and file.is_file():
            found.setdefault(name, file)
    if missing := [name for name in _ESSENTIAL if name not in found]:
        raise Unavailable(
            f"the host's loader cache has no {' or '.join(missing)} of driver {version}; "
            f"add its folder to /etc/ld.so.conf.d and run `ldconfig`, {_OTHER_WAYS}"
        )
    found.setdefault("libcuda.so", found["libcuda.so.1"])  # for linking
    return found


def _loader_cache() -> list[tuple[str, str]]:
    """Lists the names and paths of the libraries for this processor."""
    if not (ldconfig := shutil.which("ldconfig", path=f"{os.environ.get('PATH', '')}:/sbin:/usr/sbin")):
        return []
    listing = os.fsdecode(subprocess.run([ldconfig, "-p"], capture_output=True).stdout)
    architecture = _ARCHITECTURES.get(platform.machine(), "64")
    return [(name, path) for name, kind, path in _CACHE_ENTRY.findall(listing) if architecture in kind]

"""The sanitizers and debuggers that constraints/ pins. Each is installed when it is first needed."""

import platform
import shutil
from pathlib import Path

from gpumatrix.environment import toolchain
from gpumatrix.errors import Unavailable
from gpumatrix.store.locks import entry_lock, using
from gpumatrix.store.paths import cache, digest

PINS = {name: f"{name}.conda.txt" for name in ("compute-sanitizer", "cuda-gdb", "valgrind")}


def home() -> Path:
    """Containers have it mounted, so they get a tool that is fetched while they run."""
    return cache() / "tools"


def address() -> Path:
    """The path by which `home` is used, in a container too."""
    return toolchain.address(home())


def prefix(program: str) -> Path:
    return home() / f"{program}-{digest(_pins(program))}"


def is_installed(program: str) -> bool:
    return toolchain.is_installed(prefix(program))


def install(program: str) -> None:
    if platform.machine() != "x86_64":
        raise Unavailable(f"the pinned {program} is for x86-64")
    folder = prefix(program)
    with entry_lock(folder.with_name(f"{folder.name}.install")) as lock, using(folder):
        lock.wait()
        if not is_installed(program):
            shutil.rmtree(folder, ignore_errors=True)
            toolchain.install_conda(_pins(program), folder, address() / folder.name, with_dependencies=False)
            if program == "valgrind":
                _accept_stripped_loaders(folder / "libexec/valgrind/memcheck-amd64-linux")
            toolchain.mark_installed(folder)


def _accept_stripped_loaders(memcheck: Path) -> None:
    """valgrind refuses to start unless it can replace the loader's string functions, which takes their symbols.

    Debian and Ubuntu strip those, and the symbols of an older image cannot be had any more. So our copy looks for
    another loader. The errors that it then sees inside the real one are left out as noise.
    """
    patched = memcheck.read_bytes().replace(b"ld-linux-x86-64.so.2\0", b"ld-linux-x86-64.none\0")
    memcheck.unlink()  # it is a hard link to the download
    memcheck.write_bytes(patched)
    memcheck.chmod(0o755)


def _pins(program: str) -> list[str]:
    return toolchain.read_pins(PINS[program])

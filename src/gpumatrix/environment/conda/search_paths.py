"""Changes a newly installed toolchain so that its build tools find only what its compilers can use."""

from pathlib import Path

from gpumatrix.store.paths import digest

# binutils brings these along. The libraries are static, and do not link without others that CMake cannot find.
_OF_BINUTILS = (
    *(f"lib/lib{name}.a" for name in ("bfd", "ctf", "ctf-nobfd", "opcodes", "sframe")),
    *(f"include/{name}.h" for name in ("bfd", "bfdlink", "ctf", "ctf-api", "dis-asm", "sframe", "sframe-api")),
)
_FOR_CMAKE = Path(__file__).with_name("system_paths.cmake")
_FOR_PKG_CONFIG = Path(__file__).with_name("pkg-config.sh")


def identity() -> str:
    return digest(_OF_BINUTILS, _FOR_CMAKE.read_text(), _FOR_PKG_CONFIG.read_text())


def confine(folder: Path) -> None:
    for name in _OF_BINUTILS:
        (folder / name).unlink(missing_ok=True)
    # CMAKE_TOOLCHAIN_FILE would do without a patch, but projects and presets set it themselves.
    for module in folder.glob("share/cmake-*/Modules/Platform/UnixPaths.cmake"):
        original = module.read_text()
        module.unlink()  # it is a hard link to the download
        module.write_text(f"{original}\n{_FOR_CMAKE.read_text()}")
    # conda-forge's own script in front of pkg-config always adds the system's folders.
    for script in (program.with_suffix("") for program in folder.glob("bin/pkg-config.bin")):
        script.unlink()
        script.write_text(_FOR_PKG_CONFIG.read_text())
        script.chmod(0o755)

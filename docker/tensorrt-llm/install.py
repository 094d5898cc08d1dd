"""Makes a venv in which the checkout's tests run on a prebuilt TensorRT-LLM, and checks that they would import it."""

import argparse
import os
import re
import shutil
import sys
import zipfile
import zlib
from pathlib import Path

from common import install_test_extras, make_venv, note_origin, package_folder, run, start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--venv", type=Path, required=True)
    parser.add_argument("--precompiled", action="store_true", help="take only its binaries")
    origin = parser.add_mutually_exclusive_group(required=True)
    origin.add_argument("--wheel", type=Path, help="with --precompiled, also a built tree")
    origin.add_argument("--version", help="of the image's own package; with --precompiled, of NVIDIA's wheel")
    args = parser.parse_args()

    python = make_venv(args.venv)
    pip = (python, "-m", "pip")
    if os.path.exists("requirements-dev.txt"):
        run(*pip, "install", "-r", "requirements-dev.txt")
    install_test_extras(python)
    if args.precompiled:
        package = install_precompiled(python, args.wheel, args.version)
        keep_binaries(package, args.venv / "binaries")
    elif args.wheel:
        run(*pip, "install", "--no-deps", "--force-reinstall", str(args.wheel))
        package = package_folder(python)
        require(package.is_relative_to(args.venv.resolve()), f"Python imports {package}, and not the wheel")
    else:
        run(*pip, "uninstall", "--yes", "tensorrt_llm")  # an earlier run's; pip leaves the image's alone
        package = package_folder(python)
        check_release(package, args.version)
    note_origin(args.venv, package)


def install_precompiled(python: str, wheel: Path | None, version: str | None) -> Path:
    """Installs the checkout over a wheel's binaries. Upstream's setup.py knows which files to take."""
    checkout = Path("tensorrt_llm").resolve()
    for earlier in checkout.rglob("*.so"):  # they would pass for this wheel's
        earlier.unlink()
    os.environ.update(
        {"TRTLLM_PRECOMPILED_LOCATION": str(wheel)} if wheel else {"TRTLLM_USE_PRECOMPILED": str(version)}
    )
    run(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--editable", ".")
    package = package_folder(python)
    require(package == checkout, f"Python imports {package}, and not the checkout")
    require(any(checkout.rglob("*.so")), "the checkout's setup.py took no binaries from the wheel; use --wheel alone")
    if wheel:
        check_binaries(wheel)
    return package


def keep_binaries(package: Path, folder: Path) -> None:
    """A cpp/ entry compiles over them. The plugin puts them back before the next entry."""
    for binary in package.rglob("*.so"):
        copy = folder / binary.relative_to(package)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(binary, copy)


def check_binaries(wheel: Path) -> None:
    if wheel.is_dir():
        for binary in Path("tensorrt_llm").rglob("*.so"):
            require(checksum(str(binary)) == checksum(str(wheel / binary)), f"{binary} is not that of {wheel}")
        return
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            if member.filename.endswith(".so") and os.path.exists(member.filename):
                require(checksum(member.filename) == member.CRC, f"{member.filename} is not that of the wheel")


def checksum(path: str) -> int:
    crc = 0
    with open(path, "rb") as file:
        while chunk := file.read(1 << 24):
            crc = zlib.crc32(chunk, crc)
    return crc


def check_release(package: Path, version: str) -> None:
    require(not package.is_relative_to(Path.cwd()), f"Python imports {package}, and not the image's package")
    found = re.findall(r"""^__version__ = ["'](.*)["']""", (package / "version.py").read_text(), re.MULTILINE)
    require(found == [version], f"the image has TensorRT-LLM {' '.join(found)}, and --release asks for {version}")


def require(holds: bool, problem: str) -> None:
    if not holds:
        sys.exit(f"error: {problem}")


if __name__ == "__main__":
    start(main)

"""What build.py and install.py share: the lasting virtual environment, and the check of its package."""

import importlib.metadata
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Callable
from pathlib import Path

FIND_PACKAGE = "import importlib.util as u; spec = u.find_spec('tensorrt_llm'); print(spec and spec.origin or '')"


def make_venv(folder: Path) -> str:
    """Makes a venv with the image's packages, in which the checkout's requirements outlive the container."""
    constraint = folder / "keep-torch.txt"
    if not constraint.exists():
        venv.create(folder, system_site_packages=True, symlinks=True)
        if sys.prefix != sys.base_prefix:  # that setting reaches only the base, and torch may be in this venv
            packages = sysconfig.get_path("purelib", "venv", {"base": str(folder)})
            Path(packages, "outer.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
        # With this, a requirement that NVIDIA's torch does not meet fails instead of replacing it.
        torch = next(iter(importlib.metadata.distributions(name="torch")), None)
        constraint.write_text(f"torch=={torch.version}\n" if torch else "")
    os.environ["PIP_CONSTRAINT"] = constraint.as_uri()
    for note in ("package-origin", "has-all-gtests"):
        (folder / note).unlink(missing_ok=True)
    shutil.rmtree(folder / "binaries", ignore_errors=True)
    shutil.copyfile(Path(__file__).with_name("nvidia_smi.py"), folder / "bin/nvidia-smi")
    (folder / "bin/nvidia-smi").chmod(0o755)
    _link_vendored(folder / "vendored")
    return str(folder / "bin/python3")


def _link_vendored(folder: Path) -> None:
    """Links triton_kernels, which unit tests import although the checkout's top folder stays off their path."""
    folder.mkdir(exist_ok=True)
    link = folder / "triton_kernels"
    link.unlink(missing_ok=True)
    if os.path.isdir(link.name):
        link.symlink_to(Path(link.name).resolve())


def install_test_extras(python: str) -> None:
    """Installs what upstream's Jenkins adds to requirements-dev.txt."""
    if os.path.exists("requirements-grpc-smg.txt"):
        run(python, "-m", "pip", "install", "-r", "requirements-grpc-smg.txt")
    conftest = Path("tests/integration/defs/conftest.py")
    wants_opencv = conftest.exists() and b"opencv-python-headless" in conftest.read_bytes()
    if wants_opencv and not importlib.util.find_spec("cv2"):
        run(python, "-m", "pip", "install", "opencv-python-headless")


def package_folder(python: str) -> Path:
    """Finds the package from outside the checkout's top folder, without importing it, which needs a GPU."""
    answer = subprocess.run([python, "-c", FIND_PACKAGE], cwd="/", stdout=subprocess.PIPE, text=True, check=True)
    origin = answer.stdout.strip().rpartition("\n")[2]
    if not origin:
        sys.exit("error: Python finds no tensorrt_llm here; for --release, use an image that has it installed")
    return Path(origin).resolve().parent


def note_origin(environment: Path, package: Path) -> None:
    """Notes where the package lies, so that the plugin can hold each launch to it."""
    (environment / "package-origin").write_text(str(package))
    print(f"tensorrt_llm is imported from {package}")


def run(*command: str) -> None:
    print("+", shlex.join(command), flush=True)
    # Upstream's script can ask a question, and nobody is there to answer it.
    subprocess.run(command, stdin=subprocess.DEVNULL, check=True)


def start(main: Callable[[], None]) -> None:
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"`{shlex.join(error.cmd)}` failed with status {error.returncode}; its output is above")

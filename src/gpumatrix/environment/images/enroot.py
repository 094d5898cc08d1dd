"""Runs the enroot command, to fetch images and to unpack .sqsh files."""

import os
import re
import subprocess
from pathlib import Path

from gpumatrix.environment.images import registry
from gpumatrix.errors import BuildFailed
from gpumatrix.store.limits import read_text
from gpumatrix.store.paths import cache


def own_folders(top: Path) -> dict[str, str]:
    """Returns the variables that keep Enroot's files in one folder. A site's own may exist only within a job."""
    return {f"ENROOT_{name.upper()}_PATH": str(top / name) for name in ("runtime", "data", "cache")}


def for_questions() -> dict[str, str]:
    """Returns the variables for a command that changes nothing. Even that makes Enroot's folders."""
    return os.environ | own_folders(cache() / "state/enroot")


def file_named(image: str) -> Path | None:
    is_file = "://" not in image and (image.endswith((".sqsh", ".squashfs")) or image.startswith(("/", ".", "~")))
    return Path(os.path.expanduser(image)).resolve() if is_file else None


def unpack(image: str, root: Path, scratch: Path) -> list[str]:
    """Makes the folder `root` of a file or of a registry's image, and returns the image's variables."""
    env = os.environ | own_folders(scratch)
    if not (file := file_named(image)):
        file = scratch / "image.sqsh"
        message = f"Enroot cannot fetch image {image!r}; check its name, the network and Enroot's .credentials"
        registry.pull_with(["enroot", "import", f"--output={file}", _address(image)], message, env)
    if subprocess.call(["enroot", "create", "--name=root", str(file)], env=env, stdin=subprocess.DEVNULL):
        raise BuildFailed(f"Enroot cannot unpack {image}; check that it is a whole .sqsh file, and the cache's space")
    (scratch / "data/root").rename(root)
    settings = root / "etc/environment"
    lines = read_text(settings).splitlines() if settings.is_file() and not settings.is_symlink() else []
    found = filter(None, (re.fullmatch(r"""\s*(\w+)=(["']?)(.*)\2""", line) for line in lines))
    return [f"{each[1]}={each[3]}" for each in found]


def _address(image: str) -> str:
    """Every Enroot takes a registry that stands before a `#`."""
    if image.startswith("dockerd://"):
        return image
    name = re.sub(r":[\w.-]+@", "@", image.removeprefix("docker://"))  # not every one takes a tag with a digest
    first, has_slash, rest = name.partition("/")
    names_registry = has_slash and "#" not in name and ("." in first or ":" in first or first == "localhost")
    return f"docker://{first}#{rest}" if names_registry else f"docker://{name}"

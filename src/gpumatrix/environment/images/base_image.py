"""Fetches the system under the built-in image: from its registry, or if none answers, from the host's apt sources."""

import re
import shutil
import subprocess
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from io import BytesIO
from pathlib import Path

import docker
from gpumatrix.environment.images import archives, recipes
from gpumatrix.environment.images.archives import TarEntry
from gpumatrix.environment.images.docker_client import export
from gpumatrix.environment.images.registry import NoRegistry, pull_if_missing
from gpumatrix.errors import BuildFailed

_PACKAGES = ["base-files", "bash", "coreutils", "dash", "diffutils", "findutils", "grep", "gzip", "hostname"]
_PACKAGES += ["libc-bin", "mawk", "netbase", "sed", "tar", "util-linux"]
_MERGED = ("bin", "sbin", "lib", "lib64")
_FILES = {
    "etc/passwd": b"root:x:0:0:root:/root:/bin/bash\n",
    "etc/group": b"root:x:0:\n",
    "etc/nsswitch.conf": b"passwd: files\ngroup: files\nhosts: files dns\n",
}
_LINKS = {**{name: f"usr/{name}" for name in _MERGED}, "usr/bin/awk": "mawk"}


def fetch(api: docker.APIClient, archive: Path) -> bool:
    """Writes the base system as a tar file. Returns False if it came from apt, not from the image."""
    tag = try_pulling(partial(pull_if_missing, api))
    with archive.open("wb") as file:
        if tag:
            export(api, tag, file.writelines)
        else:
            file.writelines(from_apt(archive.parent / "apt"))
    return bool(tag)


def try_pulling(pull: Callable[[str], object]) -> str | None:
    """Pulls the base image, and returns its tag. Returns None where apt must stand in."""
    tag, chosen = recipes.base()
    try:
        pull(tag)
    except NoRegistry as error:
        if chosen:
            raise
        print(f"{error}\nmaking a base system from this host's apt sources instead", flush=True)
        return None
    return tag


def from_apt(scratch: Path) -> Iterator[bytes]:
    """Makes a base system from the host's apt sources, as a tar stream."""
    return archives.stream(_unpack(_download(scratch)))


def _download(folder: Path) -> list[Path]:
    """Downloads the packages. apt keeps its state in `folder`, needs no root, and still checks signatures."""
    if not (shutil.which("apt-get") and shutil.which("dpkg-deb")):
        raise BuildFailed(
            "no image registry answers, and this host has no apt to make a base image from; "
            "name an image with glibc 2.34 or later in GPUMATRIX_BASE_IMAGE, or use --runtime host"
        )
    for name in ("lists/partial", "cache/archives/partial"):
        (folder / name).mkdir(parents=True)
    (folder / "status").touch()
    # The host's hooks are for the host's own packages.
    (folder / "no-hooks").write_text(
        "".join(f"#clear APT::Update::{hook};\n" for hook in ("Pre-Invoke", "Post-Invoke", "Post-Invoke-Success"))
    )
    settings = {
        "Dir::State::Lists": folder / "lists",
        "Dir::State::status": folder / "status",
        "Dir::Cache": folder / "cache",
        "Dir::State::extended_states": folder / "extended_states",
    }
    options = [f"-o{name}={value}" for name, value in settings.items()]
    apt = ["apt-get", "-qq", f"-c{folder / 'no-hooks'}", *options, "-oDebug::NoLocking=1", "-oAcquire::Languages=none"]
    apt += ["-oAPT::Sandbox::User=root", "-oAcquire::Retries=0"]
    subprocess.call([*apt, "update"])  # some source that we do not need may be down
    if subprocess.call([*apt, "install", "-y", "--download-only", "--no-install-recommends", *_PACKAGES]):
        raise BuildFailed(
            "no image registry answers, and apt cannot download a base system; check the host's apt sources, "
            "name a local image in GPUMATRIX_BASE_IMAGE, or use --runtime host"
        )
    return sorted((folder / "cache/archives").glob("*.deb"))


def _unpack(packages: list[Path]) -> Iterator[TarEntry]:
    """The packages' files, with /bin and /lib inside /usr, and the little that their install scripts would add."""
    for package in packages:
        files = subprocess.run(["dpkg-deb", "--fsys-tarfile", package], capture_output=True, check=True).stdout
        for member, content in archives.from_tar(BytesIO(files)):
            if not re.match(r"\./usr/share/(doc|man|info|locale)/", member.name) and member.name[2:] not in _MERGED:
                member.name = _under_usr(member.name)
                member.linkname = _under_usr(member.linkname) if member.islnk() else member.linkname
                yield member, content
    yield from archives.from_bytes(_FILES)
    for name, target in _LINKS.items():
        member = tarfile.TarInfo(name)
        member.type, member.linkname = tarfile.SYMTYPE, target
        yield member, None


def _under_usr(name: str) -> str:
    return re.sub(rf"^\./({'|'.join(_MERGED)})/", r"./usr/\1/", name)

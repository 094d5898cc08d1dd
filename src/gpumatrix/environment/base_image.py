"""The base of the built-in image: pulled, or where no registry answers, made from this host's apt sources."""

import os
import re
import shutil
import subprocess
import tarfile
from contextlib import suppress
from io import BytesIO
from pathlib import Path

from docker.errors import APIError, NotFound

import docker
from gpumatrix.environment import images
from gpumatrix.errors import BuildFailed

LOCAL_TAG = "gpumatrix-base:local"
_PACKAGES = ["base-files", "bash", "coreutils", "dash", "diffutils", "findutils", "grep", "gzip", "libc-bin"]
_PACKAGES += ["hostname", "mawk", "netbase", "sed", "tar", "util-linux"]
_MERGED = ("bin", "sbin", "lib", "lib64")
_FILES = {
    "etc/passwd": "root:x:0:0:root:/root:/bin/bash\n",
    "etc/group": "root:x:0:\n",
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
}
_LINKS = {**{name: f"usr/{name}" for name in _MERGED}, "usr/bin/awk": "mawk"}


def provide(api: docker.APIClient, dockerfile: str, scratch: Path) -> str:
    (default,) = re.findall(r"^ARG BASE=(\S+)", dockerfile, re.MULTILINE)
    chosen = os.environ.get("GPUMATRIX_BASE_IMAGE")
    for tag in [chosen] if chosen else [default, LOCAL_TAG]:
        with suppress(NotFound):
            api.inspect_image(tag)
            return tag
    try:
        pull(api, chosen or default)
        return chosen or default
    except BuildFailed:
        if chosen:
            raise
    print(f"cannot pull {default}; making a base image from this host's apt sources", flush=True)
    archive = scratch / "base.tar"
    _merge(_download(scratch / "apt"), archive)
    name, version = LOCAL_TAG.split(":")
    api.import_image_from_file(str(archive), name, version)
    images.mark_built(LOCAL_TAG)
    return LOCAL_TAG


def pull(api: docker.APIClient, tag: str) -> None:
    print(f"pulling {tag}", flush=True)
    try:
        for entry in api.pull(tag, stream=True, decode=True):
            if "error" in entry:
                raise APIError("", explanation=entry["error"])
            if "progress" not in entry:
                print(entry.get("id", ""), entry.get("status", ""), flush=True)
    except APIError as error:
        raise BuildFailed(
            f"cannot pull image {tag!r}: {error.explanation}; check the name and `docker login`"
        ) from None


def _download(folder: Path) -> list[Path]:
    """With apt's state in a folder of ours: it needs no root, checks signatures, and installs nothing."""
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
    }
    settings |= {"Dir::State::extended_states": folder / "extended_states"}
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


def _merge(packages: list[Path], archive: Path) -> None:
    """The packages' files as one root file system, with /bin and /lib inside /usr."""
    added: set[str] = set()  # Docker refuses a folder that comes twice
    with tarfile.open(archive, "w") as root:
        for package in packages:
            files = subprocess.run(["dpkg-deb", "--fsys-tarfile", package], capture_output=True, check=True).stdout
            with tarfile.open(fileobj=BytesIO(files)) as unpacked:
                for member in unpacked:
                    if re.match(r"\./usr/share/(doc|man|info|locale)/", member.name) or member.name[2:] in _MERGED:
                        continue
                    content = unpacked.extractfile(member) if member.isfile() else None
                    member.name = _under_usr(member.name)
                    member.linkname = _under_usr(member.linkname) if member.islnk() else member.linkname
                    if member.name not in added:
                        added.add(member.name)
                        root.addfile(member, content)
        for name, text in _FILES.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            root.addfile(member, BytesIO(text.encode()))
        for name, target in _LINKS.items():
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE, target
            root.addfile(member)


def _under_usr(name: str) -> str:
    return re.sub(rf"^\./({'|'.join(_MERGED)})/", r"./usr/\1/", name)

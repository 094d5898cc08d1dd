"""Unpacks the Slurm of a later Debian, 24.11, so that it runs on this one with that Debian's C library."""

import subprocess
import tempfile
from pathlib import Path

import pytest

from gpumatrix.environment.conda.toolchain import install_conda
from gpumatrix.store.locks import entry_lock

RELEASE = "trixie"
PACKAGES = ["slurmctld", "slurmd", "slurm-client", "slurm-wlm-basic-plugins", "libc6", "libhwloc15", "liblua5.1-0"]


def installed():
    folder = Path(f"/var/tmp/gpumatrix-test-slurm-{RELEASE}")  # where a user without root can run it too
    with entry_lock(folder) as lock, tempfile.TemporaryDirectory() as scratch:
        lock.wait()
        if not (folder / "ready").exists():
            folder.mkdir(exist_ok=True)
            for package in _download(Path(scratch)):
                subprocess.run(["dpkg-deb", "--extract", package, folder], check=True)
            for daemon in list(folder.glob("usr/sbin/*-wlm")):  # as the packages' scripts would
                daemon.rename(daemon.with_name(daemon.name.removesuffix("-wlm")))
            _use_own_libraries(folder, Path(scratch, "patchelf"))
            (folder / "ready").touch()
    return folder


def _download(scratch):
    asking = ["apt-get", "indextargets", "--format=$(REPO_URI)", "Label: Debian"]
    if not (mirrors := subprocess.run(asking, capture_output=True, text=True).stdout.split()):
        pytest.skip("apt knows no mirror of Debian; run `apt-get update` on a Debian host")
    (scratch / "lists/partial").mkdir(parents=True)
    (scratch / "sources.list").write_text(f"deb {mirrors[0]} {RELEASE} main\n")
    settings = {
        "Dir::Etc::SourceList": scratch / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": scratch / "lists",
        "Dir::State::status": "/dev/null",
        "Dir::Cache": scratch,
        "APT::Sandbox::User": "root",
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "download", *PACKAGES], cwd=scratch, check=True)
    return scratch.glob("*.deb")


def _use_own_libraries(folder, tools):
    install_conda(["patchelf=0.17.2"], tools, tools)
    (plugins,) = folder.glob("usr/lib/*/slurm-wlm")
    (loader,) = plugins.parent.glob("ld-linux*")
    for program in folder.glob("usr/*bin/s*"):
        if not program.is_symlink() and program.read_bytes().startswith(b"\x7fELF"):
            settings = ["--set-interpreter", loader, "--force-rpath", "--set-rpath", f"{plugins}:{plugins.parent}"]
            subprocess.run([tools / "bin/patchelf", *settings, program], check=True)

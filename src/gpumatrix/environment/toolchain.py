"""Installs the packages that constraints/ pins. The host runtime and the built-in image get the same."""

import os
import platform
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from gpumatrix.environment import variables
from gpumatrix.errors import BuildFailed, Unavailable
from gpumatrix.store.account import private_folder
from gpumatrix.store.locks import entry_lock, using
from gpumatrix.store.paths import bundled, cache, digest

CUDA = 13
VARIANTS = {
    "cpp": ["cpp.conda.txt"],
    "torch-cpu": ["cpp.conda.txt", "torch-cpu.conda.txt", "torch.pip.txt"],
    "torch-gpu": ["cpp.conda.txt", "torch-gpu.pip.txt", "torch.pip.txt"],
}
_INSTALLED = ".gpumatrix-installed"


def pins(variant: str, kind: str) -> list[str]:
    return [pin for name in VARIANTS[variant] if name.endswith(f".{kind}.txt") for pin in read_pins(name)]


def read_pins(name: str) -> list[str]:
    lines = (bundled() / "constraints" / name).read_text().splitlines()
    return [pin for line in lines if (pin := line.partition("#")[0].strip())]


def identity(variant: str) -> str:
    return digest(pins(variant, "conda"), pins(variant, "pip"))


def prefix(variant: str) -> Path:
    return cache() / "toolchains" / f"{variant}-{identity(variant)}"


def address(folder: Path) -> Path:
    """The path to use it by. The compilers cannot live under one with a space, so they then get a link."""
    if re.fullmatch(r"[\w/.+-]+", str(folder), re.ASCII):
        return folder
    links = private_folder("set GPUMATRIX_CACHE to a path without spaces or accents")
    with suppress(FileExistsError):
        (links / digest(folder)).symlink_to(folder)
    return links / digest(folder)


def is_installed(folder: Path) -> bool:
    return (folder / _INSTALLED).exists()


def mark_installed(folder: Path) -> None:
    (folder / _INSTALLED).touch()


def install_on_host(variant: str) -> None:
    folder = prefix(variant)
    with entry_lock(folder.with_name(f"{folder.name}.install")) as lock, using(folder):
        lock.wait()
        if not is_installed(folder):
            install(variant, folder, address(folder))
            mark_installed(folder)


def install(variant: str, folder: Path, final: Path) -> None:
    """Into `folder`, to be used from `final`."""
    if platform.machine() != "x86_64":
        raise Unavailable("the pinned toolchain is for x86-64; use your own [image], or put the tools on PATH")
    shutil.rmtree(folder, ignore_errors=True)
    install_conda(pins(variant, "conda"), folder, final)
    if requirements := pins(variant, "pip"):
        _install_pip(requirements, folder, final)


def install_conda(specs: list[str], folder: Path, final: Path, with_dependencies: bool = True) -> None:
    """`specs` are name=version or name=version=build."""
    import asyncio

    import rattler

    async def solve_and_install(packages: Path) -> None:
        config = rattler.Config.load_from_default_locations("rattler").merge(
            rattler.Config.from_toml('tls-root-certs = "system"')
        )
        client = rattler.Client.from_config(config)
        mirror = os.environ.get("CONDA_CHANNEL_ALIAS")
        records = await rattler.solve(
            [f"{mirror.rstrip('/')}/conda-forge" if mirror else "conda-forge"],
            [" ".join([name, f"=={version}", *build]) for name, version, *build in (pin.split("=") for pin in specs)],
            gateway=rattler.Gateway(cache_dir=packages / "index", client=client),
            # Nothing may depend on this machine: the image must come out the same everywhere.
            virtual_packages=[
                rattler.GenericVirtualPackage(
                    rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
                )
                for name, version in (("__unix", "0"), ("__linux", "5.14"), ("__glibc", "2.34"))
            ],
        )
        if not with_dependencies:
            records = [each for each in records if any(pin.startswith(f"{each.name.normalized}=") for pin in specs)]
        print(f"installing {len(records)} packages ({sum(each.size or 0 for each in records) >> 20} MB)", flush=True)
        await rattler.install(
            records, folder, packages / "unpacked", show_progress=False, client=client, alternative_target_prefix=final
        )

    if bundle := variables.ca_bundle():
        os.environ.setdefault("SSL_CERT_FILE", bundle)
    print("resolving conda-forge packages", flush=True)
    with using(cache() / "packages" / "conda") as packages:
        try:
            asyncio.run(solve_and_install(packages))
        except Exception as error:  # rattler's errors have no common base
            raise BuildFailed(
                f"cannot install the toolchain from conda-forge: {error}; check the network, or name a mirror "
                "in CONDA_CHANNEL_ALIAS"
            ) from None


def _install_pip(requirements: list[str], folder: Path, final: Path) -> None:
    env = os.environ | variables.download_settings(variables.ca_bundle())
    env = {name: value for name, value in env.items() if not name.startswith("PYTHON")}
    command = [f"{folder}/bin/python", "-IB", "-m", "pip", "install", "--no-deps", "--no-compile", "--no-user"]
    with using(cache() / "packages" / "pip") as packages:
        options = ["--root-user-action=ignore", "--no-warn-script-location", f"--cache-dir={packages}"]
        if subprocess.call([*command, *options, *requirements], env=env):
            raise BuildFailed("pip cannot install the pinned packages; check the network and PIP_INDEX_URL")
    if folder != final:
        _point_scripts_at(final, folder)


def _point_scripts_at(final: Path, folder: Path) -> None:
    """pip writes the path of the Python that ran it into each script."""
    for script in (folder / "bin").iterdir():
        if script.is_file() and not script.is_symlink() and script.stat().st_size < 4096:
            text = script.read_bytes()
            if text.startswith(b"#!") and bytes(folder) in text:
                script.write_bytes(text.replace(bytes(folder), bytes(final)))

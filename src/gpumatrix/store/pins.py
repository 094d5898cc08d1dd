"""Exact versions of packages, as a lock or a record holds them."""

import platform
import re
from collections.abc import Iterable
from dataclasses import dataclass

# What the files in constraints/ pin the built-in toolchain for.
PINNED_PLATFORM = "linux-64"
PINNED_MPI = "openmpi"
PINNED_CUDA = 13
# Nothing of these shapes can be an option, a path or an address.
_CONDA = re.compile(r"\w[\w.-]*=\w[\w.+!]*=\w[\w.+]*", re.ASCII)
_PIP = re.compile(r"[a-z0-9][a-z0-9-]*==\d[\w.+!]*(?<!\.whl)(?<!\.zip)(?<!\.tar)(?<!\.gz)", re.ASCII)


@dataclass(frozen=True)
class Pins:
    """The exact versions that were chosen for an [environment]."""

    asked: str = ""  # a hash of what the manifest asked for
    platform: str = ""
    variant: str = ""  # of the toolchain
    conda: tuple[str, ...] = ()  # name=version=build; none where the tools were not ours
    pip: tuple[str, ...] = ()  # name==version
    build: tuple[str, ...] = ()  # name==version of the tools that build the project's own packages
    dependencies: str = ""  # a hash of what those packages require

    def misshapen(self) -> list[str]:
        of_conda = [pin for pin in self.conda if not _CONDA.fullmatch(pin)]
        return of_conda + [pin for pin in (*self.pip, *self.build) if not _PIP.fullmatch(pin)]


def this_platform() -> str:
    """This machine's platform, as conda names it."""
    return f"linux-{platform.machine().replace('x86_64', '64')}"


def name_in(spec: str) -> str:
    """The package that a pin or a conda spec is about."""
    return re.split(r"[^\w.-]", spec.strip().rpartition("::")[2])[0].lower()


def python_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def python_names(specs: Iterable[str]) -> set[str]:
    return {python_name(name_in(spec)) for spec in specs}

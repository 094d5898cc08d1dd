"""Keeps the pip packages of [environment], and the project's own, in a virtual environment in the build tree."""

import json
import re
import shutil
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict, cast

from gpumatrix.build.python.own_packages import OwnPackages, Wheel
from gpumatrix.build.python.pip import Pip, build_variables, failure, site_packages, versions_below, versions_in
from gpumatrix.environment import lock_file
from gpumatrix.environment.conda import toolchain
from gpumatrix.errors import UsageError, listed, plural
from gpumatrix.machine.scheduler import ResourceRequest
from gpumatrix.runtime.agent import Agent
from gpumatrix.store import sources
from gpumatrix.store.paths import PACKAGE, digest, read_state, write_whole
from gpumatrix.store.pins import name_in, python_names
from gpumatrix.workspace.folders import Workspace

_FINDER = PACKAGE / "supervisor/probes/built_modules.py"


class _InstallState(TypedDict):
    key: str  # a hash of all that the packages depend on, but for the source
    source: str  # a hash of the own packages' source
    dependencies: str  # a hash of what the own packages require
    own: list[str]  # their names
    origins: dict[str, str]  # by installed or copied path: the one in the source
    broken: list[str]  # the requirements of the environment's packages that pip has left unmet


class InstalledPackages(NamedTuple):
    versions: dict[str, str]  # by name, the project's own among them
    pins: tuple[str, ...]  # name==version of those that were fetched
    build_pins: tuple[str, ...]  # name==version of the tools that built the project's own
    dependencies: str
    origins: dict[str, str]
    notes: list[str]


class PythonPackages:
    """The virtual environment of one tree, for the archives and the source as they are when this is made."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._wanted, self._layer = workspace, workspace.wanted, workspace.python
        self._state = workspace.tree / "python.json"
        self._own = OwnPackages(workspace)
        self._key = _key_without_source(workspace) if self._wanted.requirements else ""
        self.key = self._key and digest(self._key, self._own.key)  # empty where nothing is installed

    def is_current(self) -> bool:
        if not self._wanted.requirements:
            return True
        state = read_state(self._state, _InstallState)
        is_finished = (state.get("key"), state.get("source")) == (self._key, self._own.key)
        return is_finished and self._layer.exists()

    def forget(self, lost: Collection[Path]) -> set[Path]:
        """Has everything installed anew if any of these is an installed file. Returns those."""
        installed = {path for path in lost if path.is_relative_to(self._layer)}
        if installed:
            self._state.unlink(missing_ok=True)
        return installed

    async def update(self, agent: Agent, log: Path, is_forced: bool) -> None:
        context = self._workspace.context
        async with context.local_machine.scheduler.reserve(ResourceRequest("Python packages", float("inf"), load=1)):
            with context.activity("Python packages") as activity:
                await self._install(Pip(self._workspace, agent, log, activity), is_forced)
                activity.finish("installed")

    async def _install(self, pip: Pip, is_forced: bool) -> None:
        """Installs into a new folder unless only the source was edited: a package no longer asked for must go."""
        if self._own.has_repository or any("git+" in line for line in self._wanted.requirements.lines):
            await pip.provide_git()
        if is_forced:
            self._own.forget_tools()
        wheels = await self._own.build(pip, self._key)
        dependencies = self._dependencies(wheels)
        before = read_state(self._state, _InstallState)
        self._state.unlink(missing_ok=True)
        is_same = (before.get("key"), before.get("dependencies")) == (self._key, dependencies)
        if is_same and self._layer.exists() and not is_forced:
            broken = before["broken"]
        else:
            await self._install_anew(pip, wheels, use_pins=dependencies == self._wanted.pins.dependencies)
            broken = pip.broken_requirements()
        origins = await self._install_own(pip, wheels) if wheels else {}
        own = [each.name for each in wheels]
        state = _InstallState(
            key=self._key, source=self._own.key, dependencies=dependencies, own=own, origins=origins, broken=broken
        )
        write_whole(self._state, json.dumps(state))

    def _dependencies(self, wheels: Sequence[Wheel]) -> str:
        dependencies = digest(sorted((each.name, each.requires) for each in wheels)) if wheels else ""
        if self._wanted.is_locked and dependencies != self._wanted.pins.dependencies:
            path = self._workspace.context.project.root / lock_file.FILE_NAME
            raise UsageError(
                f"{path} is stale: it no longer fits the dependencies of environment.install; {lock_file.REMEDY}"
            )
        return dependencies

    async def _install_anew(self, pip: Pip, wheels: Sequence[Wheel], use_pins: bool) -> None:
        requirements, keys = self._wanted.requirements, self._manifest_keys()
        await pip.create(self._layer)
        pins = self._wanted.pins.pip if use_pins else ()
        constraints = [*requirements.constraints, *self._held_by_conda(wheels), *pins]
        where = keys
        if self._wanted.is_locked:
            where += f", and {lock_file.REMEDY}"
        elif pins:
            where += ", or use `gpumatrix run`, which is not held to the record's versions"
        await pip.install(self._layer, [*requirements.lines, *(each.line for each in wheels)], where, constraints)
        mpi_packages = sorted(name for name in versions_in(self._layer) if re.search("mpi(?!4py)", name))
        if mpi_packages and any((self._layer / "bin" / name).exists() for name in ("mpirun", "mpiexec")):
            summary = f"pip has installed a second MPI ({', '.join(mpi_packages)}); take it out of {keys}"
            raise failure(f"{summary}, and choose the MPI with environment.mpi", pip.log)

    async def _install_own(self, pip: Pip, wheels: Sequence[Wheel]) -> dict[str, str]:
        """Installs the wheels by force, as a version says nothing of an edit. Returns where their files came from."""
        await pip.replace(self._layer, [each.line for each in wheels])
        folder = site_packages(self._layer)
        shutil.copyfile(_FINDER, folder / "gpumatrix_built.py")
        modules = [module for wheel in wheels for module in wheel.modules]
        whole = [module for wheel in wheels for module in wheel.with_built_data]
        line = f"import gpumatrix_built; gpumatrix_built.install({modules!a}, {whole!a})\n"
        write_whole(folder / "gpumatrix-built.pth", line)
        installed = {str(folder / top): path for wheel in wheels for top, path in wheel.origins.items()}
        return installed | self._own.origins()

    def _held_by_conda(self, wheels: Sequence[Wheel]) -> list[str]:
        """Constraints that keep environment.conda's packages. Unlike wheels, they suit the environment's libraries."""
        added = python_names(self._workspace.environment.conda) - python_names(toolchain.pins("cpp", "conda"))
        held = (added | python_names(self._wanted.packages.conda)) - {each.name for each in wheels}
        versions = versions_below(self._layer) if self._wanted.packages.conda else {}
        return [f"{name}=={version}" for name, version in versions.items() if name in held]

    def _manifest_keys(self) -> str:
        """The manifest's keys under which the user can change what pip is given."""
        keys = [key for key in ("pip", "requirements", "install", "conda") if getattr(self._wanted.packages, key)]
        return " or ".join(f"environment.{key}" for key in keys)

    def installed(self) -> InstalledPackages:
        """Describes the packages, which must be current."""
        state, versions = cast(_InstallState, read_state(self._state, _InstallState)), versions_in(self._layer)
        fetched = {name: version for name, version in versions.items() if name not in state["own"]}
        pins = tuple(f"{name}=={version}" for name, version in sorted(fetched.items()))
        notes = list(self._notes(state, fetched, pins))
        return InstalledPackages(versions, pins, self._own.tool_pins(), state["dependencies"], state["origins"], notes)

    def _notes(self, state: _InstallState, fetched: dict[str, str], pins: Sequence[str]) -> Iterator[str]:
        below = versions_below(self._layer)
        if replaced := [f"{name} {below[name]} with {new}" for name, new in fetched.items() if name in below]:
            yield f"pip has replaced the environment's {listed(replaced)}"
        for conflict in state["broken"]:
            yield f"Python packages conflict: {conflict}"
        loose = [name_in(pin) for pin in pins if pin not in self._wanted.pins.pip]
        if loose and self._wanted.is_locked:
            yield f"{lock_file.FILE_NAME} lacks {plural(len(loose), 'package')} needed here: {listed(loose)}"


def _key_without_source(workspace: Workspace) -> str:
    archives = sources.scan(workspace.wanted.requirements.archives).digest
    below = workspace.environment.facts and workspace.environment.facts["packages"]  # those on PATH may change
    return digest(archives, below, build_variables(workspace), workspace.path_below, _FINDER.read_text())

"""Builds wheels of the project's own Python packages, from a new copy of the source each time."""

import json
import os
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from email.parser import BytesParser
from pathlib import Path
from typing import Any

from gpumatrix import manifest
from gpumatrix.build.python.pip import Pip, versions_in
from gpumatrix.build.source_copy import update_copy
from gpumatrix.environment import lock_file
from gpumatrix.environment.requirements import OwnPackage
from gpumatrix.errors import UsageError, suggest
from gpumatrix.runtime.agent import in_thread
from gpumatrix.store import sources
from gpumatrix.store.git import git
from gpumatrix.store.limits import parse_toml, read_text
from gpumatrix.store.outputs import CODE
from gpumatrix.store.paths import digest, read_state, remove, write_whole
from gpumatrix.store.pins import python_name
from gpumatrix.workspace.folders import Workspace

_LEGACY_BACKEND = "setuptools.build_meta:__legacy__"
_METADATA = re.compile(r"[^/]+\.(dist-info|data)/")
_MODULE = re.compile(r"(\.py[ic]?|\.(cpython-[\w-]+|abi3)\.so)$")


@dataclass(frozen=True)
class Wheel:
    """A wheel that was built from the project's source."""

    name: str
    line: str  # asks pip for it, with its extras
    requires: tuple[str, ...]
    modules: tuple[str, ...]  # only the top-level modules
    with_built_data: tuple[str, ...]  # the top-level packages into which the build has put libraries or data
    origins: dict[str, str]  # by top-level file or folder: the one in the source that it came from


class OwnPackages:
    """The packages of environment.install, with their source as it is when this is made."""

    def __init__(self, workspace: Workspace) -> None:
        self._wanted, self._project = workspace.wanted, workspace.context.project
        self._packages = workspace.wanted.requirements.own
        self._folder = workspace.tree / "own"
        self._source = self._project.source  # what is copied
        self._files: sources.Index = {}
        self.key = ""  # changes with the source
        if not self._packages:
            return
        folders = [each.folder for each in self._packages]
        self._source = _repository_or_itself(Path(os.path.commonpath([self._source, *folders])))
        # setuptools would put what an earlier build left there into the wheel.
        leftovers = re.compile(rf"({'|'.join(re.escape(str(each)) for each in folders)})/build/(lib|temp|bdist)\b")
        files = [path for path in sources.checkout_files(self._source) if not leftovers.match(path)]
        self._files = sources.Scan(files, ["own packages", self._source]).index
        version = git(self._source, "describe", "--tags", "--long", "--always")
        # They are edited often, and what they mean for a build counts elsewhere.
        ours = {str(self._project.root / name) for name in (manifest.FILE_NAME, lock_file.FILE_NAME)}
        contents = {path: content for path, content in sources.contents(self._files).items() if path not in ours}
        self.key = digest(contents, version)

    @property
    def has_repository(self) -> bool:
        return bool(self._packages) and (self._source / ".git").exists()

    async def build(self, pip: Pip, tools_key: str) -> list[Wheel]:
        """Builds each package's wheel. What the builds require is kept for as long as `tools_key` stays."""
        if self._packages:
            await in_thread(self._copy)
        return [await self._build(package, pip, tools_key) for package in self._packages]

    def forget_tools(self) -> None:
        for package in self._packages:
            (self._layer(package) / "finished.json").unlink(missing_ok=True)

    def tool_pins(self) -> tuple[str, ...]:
        """The pins of the build tools. A tool of which the packages need different versions is left out."""
        found = {each for package in self._packages for each in versions_in(self._layer(package)).items()}
        names = [name for name, _ in found]
        return tuple(sorted(f"{name}=={version}" for name, version in found if names.count(name) == 1))

    def origins(self) -> dict[str, str]:
        """The folders of the copy, each with the one in the source."""
        return {str(self._copied(self._project.source)): str(self._project.source)}

    def _copy(self) -> None:
        for name in ("source", "wheels"):
            if (self._folder / name).exists():
                remove(self._folder / name)
        update_copy(self._source, self._folder / "source", self._files, {})
        for path, state in self._files.items():  # Cython goes by them, should its output lie in the source
            if not os.path.islink(copy := self._copied(Path(path))) and copy.exists():
                os.utime(copy, ns=(state.mtime, state.mtime))

    def _copied(self, path: Path) -> Path:
        return self._folder / "source" / path.relative_to(self._source)

    def _name(self, package: OwnPackage) -> str:
        return os.path.relpath(package.folder, self._project.root)

    def _layer(self, package: OwnPackage) -> Path:
        return self._folder / f"tools-{digest(self._name(package))}"

    async def _build(self, package: OwnPackage, pip: Pip, tools_key: str) -> Wheel:
        copy, what = self._copied(package.folder), f"building the package {self._name(package)!r}"
        if not copy.is_dir():
            raise UsageError(f"environment.install: git ignores {package.folder}; add that folder to the repository")
        wheels = self._folder / "wheels" / digest(self._name(package))
        await self._provide_tools(package, pip, tools_key, what)
        options = ["--no-deps", "--no-build-isolation", "--verbose", f"--wheel-dir={wheels}"]
        await pip.run(self._layer(package), ["wheel", *options, str(copy)], what)
        files = [path for path in self._files if path.startswith(f"{package.folder}/")]
        return _read_wheel(next(wheels.glob("*.whl")), package.extras, files)

    async def _provide_tools(self, package: OwnPackage, pip: Pip, tools_key: str, what: str) -> None:
        """Installs the build tools. pip's isolation would hide the environment's mpi4py, and download on each edit."""
        layer, system = self._layer(package), _build_system(package.folder / "pyproject.toml")
        stamp, answer = layer / "finished.json", layer / "answer.json"
        key, finished = digest(tools_key, system), read_state(stamp)
        stamp.unlink(missing_ok=True)
        if finished.get("key") != key:
            finished = {}
            await pip.create(layer)
            await pip.call(layer, "equip_for_builds", [], what)
            # A setup.py that declares nothing expects the project's requirements to be there.
            await self._install(package, pip, system.get("requires", ["setuptools", *self._wanted.requirements.lines]))
        arguments = [str(answer), system.get("build-backend", _LEGACY_BACKEND), *system.get("backend-path", ())]
        await pip.call(layer, "ask_backend", arguments, what, self._copied(package.folder))
        more = read_state(answer)["requires"]
        if more and more != finished.get("more"):
            await self._install(package, pip, more)
        write_whole(stamp, json.dumps({"key": key, "more": more}))

    async def _install(self, package: OwnPackage, pip: Pip, lines: Sequence[str]) -> None:
        where = f"what {self._name(package)!r} of environment.install requires for its build"
        await pip.install(self._layer(package), lines, where, self._wanted.pins.build)


def _repository_or_itself(folder: Path) -> Path:
    """The folder to copy. A package in a subfolder may read files above it, and ask git for its version."""
    top = git(folder, "ls-files") and git(folder, "rev-parse", "--show-toplevel")
    return Path(os.fsdecode(top.removesuffix(b"\n"))) if top else folder


def _build_system(file: Path) -> dict[str, Any]:
    try:
        tables = parse_toml(read_text(file)) if file.exists() else {}
    except ValueError as error:
        raise UsageError(f"{file} is not TOML ({error}); correct it") from None
    system = tables.get("build-system", {})
    lists = [system.get(key, []) for key in ("requires", "backend-path")] if isinstance(system, dict) else [None]
    if not all(isinstance(each, list) and all(isinstance(item, str) for item in each) for each in lists):
        raise UsageError(f"{file}: [build-system] needs a list of texts as `requires`; correct it")
    return dict(system)


def _read_wheel(file: Path, extras: Sequence[str], source_files: Sequence[str]) -> Wheel:
    with zipfile.ZipFile(file) as archive:
        names = archive.namelist()
        path = next(name for name in names if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
        metadata = BytesParser().parsebytes(archive.read(path), headersonly=True)
    name = python_name(metadata["Name"])
    known = [python_name(each) for each in metadata.get_all("Provides-Extra", [])]
    for extra in extras:
        if python_name(extra) not in known:  # pip would only warn
            raise UsageError(f"environment.install: {name} has no extra {extra!r}; {suggest(extra, known)}")
    files = [each for each in names if not _METADATA.match(each) and not each.endswith("/")]
    return Wheel(
        name,
        line=f"{name}[{','.join(extras)}] @ {file.as_uri()}",
        requires=tuple(sorted(metadata.get_all("Requires-Dist", []))),
        modules=_top_modules(files),
        with_built_data=_top_modules(_built_data(files, source_files)),
        origins=_origins(files, source_files),
    )


def _top_modules(files: Sequence[str]) -> tuple[str, ...]:
    return tuple(sorted({re.split(r"[./]", each)[0] for each in files}))


def _built_data(files: Sequence[str], source_files: Sequence[str]) -> list[str]:
    """The data and libraries that the build made. A library counts even if the source has one of that name."""
    in_source = {os.path.basename(path) for path in source_files if not path.endswith(".so")}
    data = [each for each in files if "/" in each and not _MODULE.search(each) and not each.endswith(CODE)]
    return [each for each in data if os.path.basename(each) not in in_source]


def _origins(files: Sequence[str], source_files: Sequence[str]) -> dict[str, str]:
    """Finds each top-level file or folder in the source, by the first Python file that both have."""
    candidates = sorted((path for path in source_files if path.endswith(".py")), key=len)
    origins = {}
    for file in files:
        top = file.partition("/")[0]
        if top in origins or not file.endswith(".py"):
            continue
        if original := next((path for path in candidates if path.endswith(f"/{file}")), None):
            origins[top] = original.removesuffix(file) + top
    return origins

"""Reads what [environment] asks of pip, from the manifest and from requirements files with all that they include."""

import glob
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gpumatrix.errors import UsageError
from gpumatrix.manifest.tables import Packages
from gpumatrix.store.limits import read_limited

_COMMENT = re.compile(r"(^|\s)#.*")
_INCLUDE = re.compile(r"(-r|-c|--requirement|--constraint)[\s=]*(.+)")
_FIND_LINKS = re.compile(r"(?:-f|--find-links)[\s=]*(.+)")
_EDITABLE = re.compile(r"^(-e|--editable)[\s=]*")
_PATH = re.compile(r"(?:[\w.-]+\s*@\s*(?=file:))?(?:file:(?://)?)?(?P<path>[^\[;]+?)(?P<rest>\s*(?:\[|;|\s--).*)?")
_EXTRAS = re.compile(r"(?P<path>.*?)\s*(?:\[(?P<extras>[\w\s,.-]*)\])?")
_REQUIRE_HASHES = "--require-hashes"
_ARCHIVES = (".whl", ".tar.gz", ".tgz", ".tar.bz2", ".zip")


class OwnPackage(NamedTuple):
    folder: Path
    extras: tuple[str, ...]


@dataclass
class Requirements:
    """What pip is to install, in lines of its own format whose paths are absolute."""

    root: Path = Path("/")
    lines: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)  # such as --index-url
    constraints: list[str] = field(default_factory=list)
    own: list[OwnPackage] = field(default_factory=list)  # built from the source, wherever they were named
    archives: list[Path] = field(default_factory=list)  # the local wheels and source archives that pip may take
    folders: list[Path] = field(default_factory=list)  # those of --find-links

    def __bool__(self) -> bool:
        return bool(self.lines or self.own)

    def portable(self) -> list[list[str]]:
        """The requirements with relative paths, which are the same in every clone."""
        own = [f"{each.folder}{list(each.extras)}" for each in self.own]
        spellings = re.compile(f"{re.escape(self.root.as_uri())}|{re.escape(str(self.root))}")
        groups = (self.lines, self.options, self.constraints, own)
        return [sorted(spellings.sub(".", line) for line in lines) for lines in groups]


def read_requirements(packages: Packages, root: Path, origin: str) -> Requirements:
    reader = _RequirementsReader(root)
    for text in packages.install:
        reader.take_own(text, f"{origin}: environment.install")
    for line in packages.pip:
        reader.take(" ".join(line.split()), root, f"{origin}: environment.pip")
    for name in packages.requirements:
        reader.include(root / name, f"{origin}: environment.requirements")
    return reader.found


class _RequirementsReader:
    def __init__(self, root: Path) -> None:
        self.found = Requirements(root)
        self._root = root
        self._seen: set[tuple[Path, bool]] = set()

    def include(self, file: Path, where: str, constrains: bool = False) -> None:
        if (file.resolve(), constrains) in self._seen:
            return
        self._seen.add((file.resolve(), constrains))
        try:
            content = read_limited(file)
            text = content.decode(json.detect_encoding(content))
        except (OSError, UnicodeError) as error:
            reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
            raise UsageError(f"{where}: cannot read {file}: {reason}; correct or remove it") from None
        uncommented = "\n".join(_COMMENT.sub("", line) for line in text.splitlines())
        joined = f"{uncommented}\n".replace("\\\n", "")
        lines = [" ".join(line.split()) for line in joined.splitlines() if line.strip()]
        for line in lines:
            if _REQUIRE_HASHES in lines and not line.startswith("-") and "--hash" not in line:
                raise UsageError(f"{file} has {_REQUIRE_HASHES}, and {line!r} has no hash; add one")
            self.take(line, file.parent, str(file), constrains)

    def take(self, line: str, folder: Path, where: str, constrains: bool = False) -> None:
        """Takes one line of a file that lies in `folder`."""
        if included := _INCLUDE.fullmatch(line):
            if "://" in included[2]:
                raise UsageError(f"{where}: nobody can tell when a file at an address changes; keep a copy of it")
            self.include(folder / included[2].strip("\"'"), where, included[1] in ("-c", "--constraint"))
        elif (links := _FIND_LINKS.fullmatch(line)) and "://" not in links[1]:
            self._take_links(folder, links[1].strip("\"'"))
        elif line.startswith("-") and not _EDITABLE.match(line):
            if line != _REQUIRE_HASHES:  # pip would apply it to the project's own packages too
                self.found.options.append(line)
        elif constrains:
            self.found.constraints.append(line)
        else:
            self._take_package(_EDITABLE.sub("", line), where)

    def _take_links(self, folder: Path, name: str) -> None:
        path = (folder / name if (folder / name).exists() else self._root / name).resolve()
        self.found.options.append(f"--find-links {path.as_uri()}")
        self.found.folders.append(path)
        self.found.archives += [Path(each) for each in sorted(glob.glob(f"{glob.escape(str(path))}/*.*"))]

    def _take_package(self, line: str, where: str) -> None:
        """Takes a requirement. As for pip, a path is relative to the working folder, which is the manifest's."""
        parts = _PATH.fullmatch(line)
        if not parts or not _is_path(parts["path"]):
            self.found.lines.append(line)
            return
        path, rest = (self._root / parts["path"]).resolve(), parts["rest"] or ""
        if not path.name.endswith(_ARCHIVES):
            self.take_own(parts["path"] + rest, where)
            return
        self.found.archives.append(path)
        self.found.lines.append(f"{path.as_uri()}{rest.replace(';', ' ;', 1)}")

    def take_own(self, text: str, where: str) -> None:
        parts = _EXTRAS.fullmatch(text.strip())
        folder = (self._root / (parts["path"] if parts else text)).resolve()
        if not (parts and any((folder / name).is_file() for name in ("pyproject.toml", "setup.py"))):
            raise UsageError(
                f"{where}: {text!r} is no folder with a pyproject.toml or a setup.py; "
                'name one relative to the manifest, as in "." or ".[test]"'
            )
        earlier = [extra for each in self.found.own if each.folder == folder for extra in each.extras]
        extras = sorted({*earlier, *re.findall(r"[\w.-]+", parts["extras"] or "")})
        self.found.own = [each for each in self.found.own if each.folder != folder]
        self.found.own.append(OwnPackage(folder, tuple(extras)))


def _is_path(text: str) -> bool:
    if "://" in text:
        return False
    return text.startswith(".") or "/" in text or text.endswith(_ARCHIVES)

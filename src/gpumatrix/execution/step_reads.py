"""Finds the variables that a prepare step may read, from its commands and the scripts that they lead to."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_LARGEST_SEARCHED = 16 << 20
_NAME = re.compile(r"[A-Za-z_]\w*")
_OUR_PREFIX = "GPUMATRIX_"  # by itself, it is the start of a name that is put together
_WORD = re.compile(r""""([^"\n]+)"|'([^'\n]+)'|([\w.+@/-]+)""")
_PYTHON_IMPORT = re.compile(r"\bfrom +([\w.]+) +import +(\([^)]*\)|[\w, ]+)|\bimport +([\w., ]+)")
_SCRIPT_IN_PYTHON = re.compile(r"[\w.+@/-]+\.(?:py|sh|bash)\b")
_RECIPES = {"make": ("GNUmakefile", "Makefile", "makefile"), "cmake": ("CMakeLists.txt",), "pip": ("setup.py",)}
_LISTS_VARIABLES = re.compile(r"(^|[;&|(`])\s*(env|printenv|set|export -p)[ \t]*([|>;)&`]|$)|\$\{!\w+[*@]?\}", re.M)
_PROGRAMS_AND_SETTINGS = ("", ".py", ".sh", ".bash", ".mk", ".cmake", ".pl", ".yaml", ".yml", ".toml", ".cfg", ".ini")
_DEAF_PROGRAMS = {
    *("[", "cat", "cd", "chmod", "cmp", "cp", "echo", "exit", "false", "head", "ln", "ls", "mkdir", "mv"),
    *("printf", "rm", "sleep", "test", "touch", "true"),
}


@dataclass(frozen=True)
class Reads:
    words: frozenset[str]  # every word in the step's texts that could be a variable's name
    lists_all: bool  # it prints its variables, whatever their names
    runs_programs: bool  # any that may read variables of their own

    def names(self, variable: str) -> bool:
        put_together = variable.startswith(_OUR_PREFIX) and _OUR_PREFIX in self.words
        return self.lists_all or put_together or variable in self.words


@dataclass(frozen=True)
class _Text:
    words: frozenset[str]
    lists_all: bool
    leads_to: tuple[Path, ...]


class Search:
    """It reads each file once. `folders` are where relative paths, programs and Python modules may lie."""

    def __init__(self, folders: Sequence[Path], unsettled: Path) -> None:
        self._folders = folders
        self._unsettled = unsettled  # what steps make is not there at first, and must not change the answer later
        self._files: dict[Path, _Text] = {}

    def reads(self, commands: Sequence[str], settings: Iterable[str], inputs: Iterable[str]) -> Reads:
        """`settings` are the values of the step's own variables, and `inputs` the files that it declares."""
        runs_programs = not all(map(_is_deaf, commands))
        texts = [self._parse(text, self._folders) for text in (*commands, *settings)]
        declared = [path for path in map(Path, inputs) if path.suffix in _PROGRAMS_AND_SETTINGS]  # data may be large
        waiting = [*declared, *(path for text in texts for path in text.leads_to)] if runs_programs else []
        seen = set()
        while waiting:
            if (path := waiting.pop()) not in seen and not path.is_relative_to(self._unsettled):
                seen.add(path)
                texts.append(self._file(path))
                waiting += texts[-1].leads_to
        words = frozenset(word for text in texts for word in text.words)
        return Reads(words, any(text.lists_all for text in texts), runs_programs)

    def _file(self, path: Path) -> _Text:
        if path not in self._files:
            text, folders = _read(path), [path.parent, *self._folders]
            if path.suffix == ".py":
                leads_to = (*_imported(text, folders), *_existing(_SCRIPT_IN_PYTHON.findall(text), folders))
                self._files[path] = _Text(_words(text), False, leads_to)
            elif _is_script(path, text):
                self._files[path] = self._parse(text, folders)
            else:
                self._files[path] = _Text(frozenset(re.findall(rf"{_OUR_PREFIX}\w*", text)), False, ())
        return self._files[path]

    def _parse(self, text: str, folders: Sequence[Path]) -> _Text:
        """A command, or a script in any language. `$(dirname "$0")/next.sh` leads to next.sh."""
        words = {word for found in _WORD.findall(text) for word in found if word}
        words |= set(re.findall(r"[\w.+@/-]+", text))
        named = [*words, *(word.lstrip("/") for word in words)]
        named += [
            f"{word}/{name}" for tool in words & _RECIPES.keys() for name in _RECIPES[tool] for word in {".", *words}
        ]
        modules = [path for name in re.findall(r"-m +([\w.]+)", text) for path in _module_files(f"{name}.__main__")]
        leads_to = (*_existing([*named, *modules], folders), *_imported(text, folders))
        return _Text(_words(text), bool(_LISTS_VARIABLES.search(text)), leads_to)


def _is_deaf(command: str) -> bool:
    """It starts only programs that no variable could make write anything else."""
    parts = [part.split() for part in re.split(r"[;&|()`\n]", command)]
    return all(words[0] in _DEAF_PROGRAMS for words in parts if words)


def _is_script(path: Path, text: str) -> bool:
    by_name = path.suffix in (".sh", ".bash", ".mk", ".cmake") or any(path.name in each for each in _RECIPES.values())
    return by_name or text.startswith("#!")


def _words(text: str) -> frozenset[str]:
    return frozenset(_NAME.findall(text))


def _imported(text: str, folders: Sequence[Path]) -> Iterator[Path]:
    for package, members, modules in _PYTHON_IMPORT.findall(text):
        names = [f"{package}.{member}" for member in _NAME.findall(members)] + re.findall(r"[\w.]+", modules)
        up = "../" * max(0, len(package) - len(package.lstrip(".")) - 1)
        yield from _existing({up + file for name in names for file in _module_files(name)}, folders)


def _module_files(module: str) -> Iterator[str]:
    """Also those of the packages that it lies in."""
    parts = [part for part in module.split(".") if part]
    for count in range(1, len(parts) + 1):
        path = "/".join(parts[:count])
        yield from (f"{path}.py", f"{path}/__init__.py")


def _existing(names: Iterable[str], folders: Sequence[Path]) -> Iterator[Path]:
    for path in {os.path.join(folder, name) for name in names for folder in folders}:
        if os.path.isfile(path):
            yield Path(os.path.normpath(path))


def _read(path: Path) -> str:
    with suppress(OSError):
        if 0 < path.stat().st_size <= _LARGEST_SEARCHED:  # the kernel's files have no size, and may have no end
            return path.read_bytes().decode(errors="replace")
    return ""

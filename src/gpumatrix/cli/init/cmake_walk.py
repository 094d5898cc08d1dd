"""Follows a CMake project far enough to see its options, packages, tests and programs."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from gpumatrix.cli.init.cmake_language import UNKNOWN, Answer, Call, Word, blocks, calls_in, holds, truth
from gpumatrix.store.limits import read_text

BUILD = "{build}"
MOST_DEPTH = 20
_VARIABLE = re.compile(r"\$\{([^${}]*)\}")
_VENDORED = re.compile(r"(3rd|third)[-_]?party|extern(al)?s?|vendor|deps|g(oogle)?test|catch2?|doctest", re.IGNORECASE)


class Step(NamedTuple):
    """A command that CMake may reach, with its variables filled in."""

    name: str
    words: list[str]
    variables: dict[str, str]  # those of its folder; later commands change them


class Walk:
    def __init__(self, root: Path, is_wanted: Callable[[str], bool]) -> None:
        """It turns on the switches that `is_wanted`."""
        self._root, self._is_wanted = root.resolve(), is_wanted
        self.turned_on: dict[str, None] = {}
        self._functions: dict[str, tuple[Call, list[Call]]] = {}
        self._depth = 0

    def steps(self) -> Iterator[Step]:
        variables = {"CMAKE_SOURCE_DIR": str(self._root), "CMAKE_BINARY_DIR": BUILD}
        variables |= dict.fromkeys(["WIN32", "MSVC", "APPLE", "SKBUILD"], "OFF")
        return self._folder(self._root, BUILD, variables)

    def _folder(self, source: Path, build: str, inherited: dict[str, str]) -> Iterator[Step]:
        own = {"CMAKE_CURRENT_SOURCE_DIR": str(source), "CMAKE_CURRENT_LIST_DIR": str(source)}
        return self._file(source / "CMakeLists.txt", inherited | own | {"CMAKE_CURRENT_BINARY_DIR": build})

    def _file(self, path: Path, variables: dict[str, str]) -> Iterator[Step]:
        if os.path.isfile(path):
            yield from self._run(list(calls_in(read_text(path))), variables)

    def _run(self, calls: list[Call], variables: dict[str, str]) -> Iterator[Step]:
        self._depth += 1
        position = 0
        while position < len(calls) and self._depth < MOST_DEPTH:
            if calls[position].name in ("if", "foreach", "function", "macro"):
                branches, position = blocks(calls, position)
                yield from self._block(branches, variables)
            else:
                yield from self._command(calls[position], variables)
                position += 1
        self._depth -= 1

    def _block(self, branches: list[tuple[Call, list[Call]]], variables: dict[str, str]) -> Iterator[Step]:
        (opening, body), *_ = branches
        name, *items = _filled(opening.words, variables) or [""]
        if opening.name in ("function", "macro"):
            self._functions[name.lower()] = (opening, body)
        elif opening.name == "foreach":
            for item in _items(items, variables):
                variables[name] = item
                yield from self._run(body, variables)
        else:
            for head, body in branches:
                answer = head.name == "else" or holds(
                    _filled(head.words, variables), lambda w: self._is_on(w, variables)
                )
                if answer is not False:
                    yield from self._run(body, variables)
                if answer:
                    return

    def _is_on(self, word: str, variables: dict[str, str]) -> Answer:
        if word not in variables and self._is_wanted(word):
            self._declare(word, "OFF", variables)
        if word in variables:
            return truth(variables[word])
        return truth(word) if re.fullmatch(r"ON|OFF|TRUE|FALSE|\d", word) else None

    def _declare(self, name: str, default: str, variables: dict[str, str]) -> None:
        if name in self.turned_on or (self._is_wanted(name) and not truth(variables.get(name, default))):
            self.turned_on[name], variables[name] = None, "ON"
        variables.setdefault(name, default)

    def _command(self, call: Call, variables: dict[str, str]) -> Iterator[Step]:
        words = _filled(call.words, variables)
        yield Step(call.name, words, variables)
        source = Path(variables["CMAKE_CURRENT_SOURCE_DIR"])
        if call.name in self._functions:
            yield from self._call(call.name, words, variables)
        elif not words or UNKNOWN in words[0]:
            return
        elif call.name == "add_subdirectory":
            folder = Path(os.path.normpath(source / words[0]))
            if folder.is_relative_to(self._root) and not any(map(_VENDORED.fullmatch, Path(words[0]).parts[-2:])):
                own = words[1] if words[1:] and words[1].islower() else os.path.relpath(folder, source)
                yield from self._folder(folder, os.path.join(variables["CMAKE_CURRENT_BINARY_DIR"], own), variables)
        elif call.name == "include":
            for folder_name in ["", *variables.get("CMAKE_MODULE_PATH", "").split(";")]:
                yield from self._file(source / folder_name / f"{words[0].removesuffix('.cmake')}.cmake", variables)
        elif call.name in ("option", "cmake_dependent_option"):
            self._declare(words[0], words[2] if words[2:] else "OFF", variables)
        elif call.name == "set" and "CACHE" in words[2:3] and "FORCE" not in words:
            self._declare(words[0], words[1], variables)
        else:
            variables |= _assigned(call.name, words, variables)

    def _call(self, name: str, arguments: list[str], variables: dict[str, str]) -> Iterator[Step]:
        """As a macro, which is near enough."""
        opening, body = self._functions.pop(name)  # so that it does not call itself
        parameters = [word.text for word in opening.words[1:]]
        variables |= dict(zip(parameters, arguments, strict=False))
        variables |= {"ARGN": ";".join(arguments[len(parameters) :]), "ARGV": ";".join(arguments)}
        variables |= {f"ARGV{number}": argument for number, argument in enumerate(arguments)}
        yield from self._run(body, variables)
        self._functions[name] = (opening, body)


def _filled(words: list[Word], variables: dict[str, str]) -> list[str]:
    filled: list[str] = []
    for text, is_quoted in words:
        for _ in range(3):  # a name may have a variable in it
            text = _VARIABLE.sub(lambda found: variables.get(found[1], UNKNOWN), text)
        filled += [text] if is_quoted else filter(None, text.split(";"))
    return filled


def _items(words: list[str], variables: dict[str, str]) -> list[str]:
    """Of a foreach."""
    if words[:2] == ["IN", "LISTS"]:
        return [item for name in words[2:] for item in variables.get(name, UNKNOWN).split(";") if item]
    if words[:1] == ["RANGE"]:
        return [UNKNOWN]
    return words[2:] if words[:1] == ["IN"] else words


def _assigned(command: str, words: list[str], variables: dict[str, str]) -> dict[str, str]:
    source, build = variables["CMAKE_CURRENT_SOURCE_DIR"], variables["CMAKE_CURRENT_BINARY_DIR"]
    match [command, *words]:
        case ["project", name, *_]:
            folders = {"SOURCE_DIR": source, "BINARY_DIR": build}
            named = {f"{owner}_{kind}": folder for owner in ("PROJECT", name) for kind, folder in folders.items()}
            return {"PROJECT_NAME": name, "CMAKE_PROJECT_NAME": variables.get("CMAKE_PROJECT_NAME", name), **named}
        case ["set", name, *values]:
            ends = [values.index(word) for word in ("CACHE", "PARENT_SCOPE") if word in values]
            return {name: ";".join(values[: min(ends, default=None)])}
        case ["list", "APPEND", name, *values]:
            return {name: ";".join(filter(None, [variables.get(name), *values]))}
        case ["file", "GLOB" | "GLOB_RECURSE" as how, name, *patterns]:
            return {name: ";".join(_globbed(source, patterns, how == "GLOB_RECURSE"))}
        case ["get_filename_component", name, path, "NAME_WE" | "NAME_WLE"]:
            return {name: Path(path).stem}
        case ["string", "REPLACE", old, new, name, *texts]:
            return {name: "".join(texts).replace(old, new)}
    return {}


def _globbed(source: str, patterns: list[str], is_recursive: bool) -> Iterator[str]:
    for pattern in (each.removeprefix(f"{source}/") for each in patterns if UNKNOWN not in each):
        folder, name = os.path.split(pattern)
        found = glob.glob(os.path.join(folder, "**" if is_recursive else "", name), root_dir=source, recursive=True)
        yield from (os.path.join(source, path) for path in sorted(found))

"""Chooses among the presets of CMakePresets.json. What a preset means for a run, CMake itself works out then."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpumatrix.cli.commands.init.cmake_conditions import Truth, conjunction, constant, disjunction, negation
from gpumatrix.cli.commands.init.switches import OptionName
from gpumatrix.errors import UsageError, listed
from gpumatrix.store.limits import read_text

FILE_NAME = "CMakePresets.json"
Preset = dict[str, Any]
_USUAL = ("CI", "DEFAULT", "ALL", "DEV", "TEST", "TESTS", "DEBUG")  # words of a name, the likeliest first
_UNUSUAL = re.compile(
    r"[ATMU]B?SAN|SANITI[SZ]\w+|COV(ERAGE)?|TIDY|LINT|VALGRIND|DOCS?|BENCH\w*|FUZZ\w*|NIGHTLY|SLOW|LONG"
)
_OTHER_SYSTEMS = {
    "WINDOWS",
    "WIN",
    "WIN32",
    "WIN64",
    "MSVC",
    "MINGW",
    "MAC",
    "MACOS",
    "OSX",
    "DARWIN",
    "IOS",
    "ANDROID",
}
_OTHER_GPUS = {"HIP", "ROCM", "SYCL"}
_GENERATORS = ("Ninja", "Ninja Multi-Config", "Unix Makefiles")
_COMPILER_VARIABLE = re.compile(r"CMAKE_(C|CXX|Fortran|CUDA)_COMPILER|CC|CXX|FC|CUDACXX")
_LINTER_VARIABLE = re.compile(r"CMAKE_\w+_(CLANG_TIDY|CPPCHECK|CPPLINT|INCLUDE_WHAT_YOU_USE)")
_BUILT_IN_COMPILER = re.compile(r"cc|c\+\+|gcc|g\+\+|gfortran|nvcc|mpi(cc|cxx|c\+\+|fort|f90|f77)")


@dataclass(frozen=True)
class PresetChoice:
    configure: str | None = None
    tests: list[str] = field(default_factory=list)  # each gets a launch
    variables: dict[str, str] = field(default_factory=dict)  # the cache variables of `configure`
    notes: list[str] = field(default_factory=list)


def choose_preset(root: Path) -> PresetChoice:
    if not (root / FILE_NAME).is_file():
        return PresetChoice()
    try:
        files = list(_read(root, root / FILE_NAME, set()))
        return _choose(_usable(files, "configurePresets"), _usable(files, "testPresets"))
    except (ValueError, TypeError, AttributeError, LookupError, RecursionError, OSError, re.error) as error:
        raise UsageError(
            f"cannot read the presets of {root / FILE_NAME} ({error}); check them with `cmake --list-presets`, and run "
            "init again"
        ) from None


def _read(root: Path, file: Path, seen: set[Path]) -> Iterator[Preset]:
    """Yields the content of a file, and of those that it includes."""
    if file.resolve() in seen:
        return
    seen.add(file.resolve())
    content = json.loads(read_text(file))
    yield content
    for name in content.get("include", []):
        name = _on_linux(name).replace("${sourceDir}", str(root)).replace("${fileDir}", str(file.parent))
        if "$" not in name:  # otherwise the caller's variables choose it
            yield from _read(root, file.parent / name, seen)


def _on_linux(text: str) -> str:
    return text.replace("${hostSystemName}", "Linux")


def _usable(files: list[Preset], kind: str) -> dict[str, Preset]:
    """Returns the presets that are neither hidden nor turned off on Linux, each with what it inherits."""
    declared = {preset["name"]: preset for content in files for preset in content.get(kind, [])}
    shown = {name: _with_inherited(each, declared) for name, each in declared.items() if not each.get("hidden")}
    return {name: each for name, each in shown.items() if _holds(each.get("condition")) is not False}


def _with_inherited(preset: Preset, declared: dict[str, Preset]) -> Preset:
    inherits = preset.get("inherits", [])
    names = [inherits] if isinstance(inherits, str) else inherits
    parents = [_with_inherited(declared[name], declared) for name in names if name in declared]
    merged: Preset = {}
    for each in (*reversed(parents), preset):  # an earlier parent wins over a later one
        merged |= each | {key: merged.get(key, {}) | each.get(key, {}) for key in ("cacheVariables", "environment")}
    return merged


def _holds(condition: Preset | bool | None) -> Truth:
    if not isinstance(condition, dict):
        return condition is not False
    match kind := condition["type"]:
        case "const":
            return bool(condition["value"])
        case "not":
            return negation(_holds(condition["condition"]))
        case "allOf" | "anyOf":
            return (conjunction if kind == "allOf" else disjunction)(map(_holds, condition["conditions"]))
        case "equals" | "notEquals":
            texts = [condition["lhs"], condition["rhs"]]
        case "inList" | "notInList":
            texts = [condition["string"], *condition["list"]]
        case _:
            texts = [condition["string"], condition["regex"]]
    # A build gets none of the caller's variables, unless the manifest passes them on.
    subject, *others = texts = [re.sub(r"\$penv\{\w+\}", "", _on_linux(text)) for text in texts]
    if any(re.search(r"\$\w*\{", text) for text in texts):
        return None
    is_met = bool(re.search(others[0], subject)) if "regex" in condition else subject in others
    return is_met != str(kind).startswith("not")


def _variables(preset: Preset, key: str = "cacheVariables") -> dict[str, str]:
    values = {name: each["value"] if isinstance(each, dict) else each for name, each in preset[key].items()}
    return {name: str(value) for name, value in values.items() if value is not None}


def _words(name: str) -> list[str]:
    return OptionName(name, ()).words


def _fits_environment(name: str, preset: Preset) -> bool:
    """Tells whether the built-in environment has the generator and the tools that a configure preset names."""
    variables = _variables(preset, "environment") | _variables(preset)
    compilers = [value for key, value in variables.items() if _COMPILER_VARIABLE.fullmatch(key)]
    toolchain = preset.get("toolchainFile") or variables.get("CMAKE_TOOLCHAIN_FILE", "")
    return (
        preset.get("generator", "Ninja") in _GENERATORS
        and all(map(_BUILT_IN_COMPILER.fullmatch, compilers))
        and not any(value for key, value in variables.items() if _LINTER_VARIABLE.fullmatch(key))
        and not (os.path.isabs(toolchain) or "env{" in toolchain)
        and variables.get("CMAKE_SYSTEM_NAME", "Linux") == "Linux"
        and (_OTHER_SYSTEMS | _OTHER_GPUS).isdisjoint(_words(name))
    )


def _choose(configure: dict[str, Preset], tests: dict[str, Preset]) -> PresetChoice:
    def tests_for(name: str) -> dict[str, Preset]:
        return {test: each for test, each in tests.items() if each.get("configurePreset") == name}

    fitting = [name for name, each in configure.items() if _fits_environment(name, each)]
    if not fitting:
        others = f": {listed(configure)} need another system or other tools" if configure else ""
        return PresetChoice(notes=[f"No configure preset of {FILE_NAME} fits the built-in environment{others}."])
    chosen = min(fitting, key=lambda name: _rank(name, configure[name], bool(tests_for(name))))
    chosen_tests = _choose_tests(chosen, tests_for(chosen))
    variables = _variables(configure[chosen])
    notes = [_chose("configure preset", [chosen], configure)]
    if chosen_tests:
        notes.append(_chose("test preset", chosen_tests, tests_for(chosen)))
    return PresetChoice(chosen, chosen_tests, variables, notes)


def _chose(kind: str, chosen: list[str], among: dict[str, Preset]) -> str:
    others = [name for name in among if name not in chosen]
    return f"Chose the {kind} {listed(chosen)}." + (f" Others: {listed(others)}." if others else "")


def _rank(name: str, preset: Preset, has_test_preset: bool) -> tuple[object, ...]:
    """Sorts the configure presets, the best first."""
    words, variables = _words(name), _variables(preset)
    options = [(OptionName(key, ()), constant(value)) for key, value in variables.items()]
    mpi = [value for option, value in options if option.names_mpi and not option.is_doubtful]
    test_switches = [value for option, value in options if option.names_tests and option.is_plain_switch]
    lacks_mpi = False in mpi or not {"NO", "WITHOUT"}.isdisjoint(words) or not {"SERIAL", "NOMPI"}.isdisjoint(words)
    return (
        False in test_switches and True not in test_switches,
        _is_unusual(name),
        not has_test_preset,
        lacks_mpi and True not in mpi,
        not (True in mpi or "MPI" in words),
        _likelihood(name),
        variables.get("CMAKE_BUILD_TYPE", "").lower() != "debug",
        len(words),
    )


def _is_unusual(name: str) -> bool:
    return any(map(_UNUSUAL.fullmatch, _words(name)))


def _likelihood(name: str) -> int:
    return min((_USUAL.index(word) for word in _words(name) if word in _USUAL), default=len(_USUAL))


def _choose_tests(configure: str, tests: dict[str, Preset]) -> list[str]:
    """Returns the main test preset. Where each has only a part of the tests, it returns them all."""
    usual = [name for name in tests if not _is_unusual(name)] or list(tests)
    whole = [name for name in usual if name == configure or not tests[name].get("filter", {}).get("include")]
    return [min(whole, key=lambda name: (name != configure, _likelihood(name)))] if whole else usual

"""Finds the settings of CTest that its list of tests does not show. It runs inside the environment."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from typing import Iterator, TypedDict

_OTHER_FILE = re.compile(r'^\s*(subdirs|add_subdirectory|include)\s*\(\s*"?([^"\n)]+)', re.MULTILINE | re.IGNORECASE)
_SPEC_FILE = re.compile(r'^\s*set\s*\(\s*CTEST_RESOURCE_SPEC_FILE\s+"?([^"\n)]*)', re.MULTILINE | re.IGNORECASE)
_WRITING_VARIABLES = """
get_cmake_property(gpumatrix_names VARIABLES)
foreach(name IN LISTS gpumatrix_names)
  if(name MATCHES "^(CTEST_CUSTOM_.*|CMAKE_ROOT|CMAKE_VERSION)$")
    file(WRITE "${gpumatrix_folder}/${name}" "${${name}}")
  endif()
endforeach()
"""
NEWEST_KNOWN_CMAKE = (4, 4)  # each of its settings is followed, or has no effect on a verdict


class Settings(TypedDict, total=False):
    custom: dict[str, str]  # the CTEST_CUSTOM_* variables of CTestCustom.cmake
    variables: list[str]  # the names of the CTEST_* variables in the environment
    # The names of test properties and variables that may be new in this CMake. It is left out if nothing tells.
    documented: list[str]
    timeout: float  # the TimeOut of DartConfiguration.tcl
    configurations: list[str]  # of a tree that has several, if its tests depend on which is chosen
    unavailable: list[str]  # the tests that CTest would fail for the lack of a configuration
    spec_file: str  # CTEST_RESOURCE_SPEC_FILE


def settings_of(folder: str, ctest: str) -> Settings:
    """All but `unavailable`."""
    dashboard = _dashboard_settings(folder)
    custom = _evaluate_custom_file(dashboard.get("BuildDirectory") or folder, ctest)
    documented = _documented(custom.pop("CMAKE_ROOT"), custom.pop("CMAKE_VERSION"))
    settings = Settings(custom=custom, variables=[name for name in os.environ if name.startswith("CTEST_")])
    if documented is not None:
        settings["documented"] = documented
    if seconds := re.match(r"\d+", dashboard.get("TimeOut", "")):
        settings["timeout"] = float(seconds[0])
    for text in test_files(folder):
        for path in _SPEC_FILE.findall(text):
            settings["spec_file"] = path
        if "CTEST_CONFIGURATION_TYPE" in text and "configurations" not in settings:
            settings["configurations"] = _configurations(folder)
    return settings


def _documented(root: str, version: str) -> list[str] | None:
    if tuple(map(int, version.split(".")[:2])) <= NEWEST_KNOWN_CMAKE:
        return []
    with suppress(OSError):
        pages = [*os.listdir(f"{root}/Help/prop_test"), *os.listdir(f"{root}/Help/envvar")]
        pages += [page for page in os.listdir(f"{root}/Help/variable") if page.startswith("CTEST_CUSTOM_")]
        return [os.path.splitext(page)[0] for page in pages]
    return None


def test_files(folder: str) -> Iterator[str]:
    """The texts of the files from which CTest learns its tests, as far as those name each other literally."""
    pending, seen = [(folder, "CTestTestfile.cmake")], set()
    while pending:
        own_folder, name = pending.pop()
        path = os.path.realpath(os.path.join(own_folder, name))
        if path in seen:
            continue
        seen.add(path)
        text = _read(path)
        yield text
        for command, other in _OTHER_FILE.findall(text):
            is_file = command.lower() == "include"
            pending.append((own_folder, other) if is_file else (os.path.join(own_folder, other), "CTestTestfile.cmake"))


def _read(path: str) -> str:
    with suppress(OSError), open(path, "rb") as file:
        return os.fsdecode(file.read())
    return ""


def _dashboard_settings(folder: str) -> dict[str, str]:
    text = _read(f"{folder}/CTestConfiguration.ini") or _read(f"{folder}/DartConfiguration.tcl")
    return {key: value.strip() for key, value in re.findall(r"^\s*(\w+):(.*)", text, re.MULTILINE)}


def _evaluate_custom_file(folder: str, ctest: str) -> dict[str, str]:
    """The variables that the folder's CTestCustom file sets, with CMAKE_ROOT and CMAKE_VERSION."""
    beside = os.path.dirname(os.path.realpath(shutil.which(ctest) or ctest))
    cmake = shutil.which("cmake", path=beside) or "cmake"
    custom = next(filter(os.path.exists, (f"{folder}/CTestCustom.cmake", f"{folder}/CTestCustom.ctest")), None)
    with tempfile.TemporaryDirectory() as answers, tempfile.NamedTemporaryFile("w") as script:
        script.write(f"include([==[{custom}]==])\n" if custom else "")
        script.write(f"set(gpumatrix_folder [==[{answers}]==]){_WRITING_VARIABLES}")
        script.flush()
        if subprocess.run([cmake, "-P", script.name], cwd=folder, stdin=subprocess.DEVNULL).returncode:
            sys.exit(f"CMake cannot read {custom}")
        return {name: _read(f"{answers}/{name}") for name in os.listdir(answers)}


def _configurations(folder: str) -> list[str]:
    """Those of the build tree that holds the folder; none where its generator has only one."""
    while not (cache := _read(f"{folder}/CMakeCache.txt")) and folder != "/":
        folder = os.path.dirname(os.path.abspath(folder))
    if not re.search(r"^CMAKE_GENERATOR:\w+=.*Multi-Config", cache, re.MULTILINE):
        return []
    named = re.search(r"^CMAKE_CONFIGURATION_TYPES:\w+=(.+)", cache, re.MULTILINE)
    return named[1].split(";") if named else ["Debug", "Release", "RelWithDebInfo"]

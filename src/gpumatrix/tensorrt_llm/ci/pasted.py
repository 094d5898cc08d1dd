"""Finds the test that someone has pasted from upstream's log or report."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from gpumatrix.errors import UsageError, suggest
from gpumatrix.tensorrt_llm.checkout import text_of
from gpumatrix.tensorrt_llm.ci.entries import UNIT, ListEntry, read_entry

_BEFORE = re.compile(r"^(?:(?:FAILED|ERROR|-)\s+)?(?:full:[^/\s]+/)?")
# A message after the id, or the outcome that -v prints there. An id's own parameters may hold anything.
_AFTER = re.compile(r"^((?:[^\[]|\[.*?\](?=\s|$))*?)\s+(?:- .*|(?:FAILED|ERROR|PASSED|SKIPPED)\b.*|<- .*)$")
_STAGE = re.compile(r"^([A-Z][\w+\[\]-]*)[/.]")
_FOLDERS = re.compile(r"^(?:.*?/)??(?:tests/integration/defs/|tests/(?=unittest/))")


def read_pasted(pasted: str, ids: Collection[str], root: Path) -> tuple[str | None, ListEntry]:
    """Returns the stage in front of a pasted test, if any, and the test. `ids` are those of all lists."""
    text = _AFTER.sub(r"\1", _BEFORE.sub("", pasted.strip()))
    stage = _STAGE.match(text)
    text = _FOLDERS.sub("", text[stage.end() :] if stage else text)
    try:
        return (stage[1] if stage else None), read_entry(_with_slashes(text, ids, root), "--test")
    except ValueError as error:
        raise UsageError(f"--test {pasted!r}: {error}") from None


def advice_on(test: ListEntry, root: Path) -> str | None:
    """Returns what to say if a unit test turns out not to exist, or None where not even its file does."""
    files = [root / "tests" / path.partition("::")[0] for path in test.paths]
    if not (files and all(map(os.path.exists, files))):
        return None
    names = re.findall(r"def (test\w*)", text_of(files[0]) if files[0].is_file() else "")
    name = test.id.partition("[")[0].rpartition("::")[2]
    if name in names or not names or "::" not in test.id:
        return f"check {test.id}, and its parameters"
    return f"there is no {test.id}; {suggest(name, names)}"


def _with_slashes(text: str, ids: Collection[str], root: Path) -> str:
    """Makes a node id of JUnit's form, folder.module.Class.test[parameters], which Jenkins' pages show."""
    name, bracket, parameters = text.partition("[")
    if "::" in name or "/" in name:
        return text
    if name == "test_unittests.test_unittests_v2":
        return f"test_unittests.py::test_unittests_v2[{parameters}"
    if listed := next((each for each in ids if _dotted(each) == text), None):
        return listed
    parts = name.split(".")
    for count in range(2, len(parts) + 1):
        file = "/".join(parts[:count]) + ".py"
        if file.startswith(UNIT) and (root / "tests" / file).is_file():
            return "::".join([file, *parts[count:]]) + bracket + parameters
    return text


def _dotted(test: str) -> str:
    name, bracket, parameters = test.partition("[")
    return re.sub(r"\.py::|::|/", ".", name) + bracket + parameters

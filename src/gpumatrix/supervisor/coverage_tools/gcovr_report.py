"""Has gcovr read gcov's counters, merge its own JSON files, and write Cobertura. It runs on the pinned gcovr's Python.

Its arguments are a function of this file, and the path of a JSON file with that function's arguments. The answer
replaces that file.
"""

from __future__ import annotations

import gc
import glob
import json
import multiprocessing
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache
from importlib import import_module, reload
from pathlib import Path
from typing import Any, Iterable, Iterator

_THRESHOLDS = "gpumatrix/thresholds"  # a key that we add to gcovr's JSON
_MARK = b"<!-- Merged by gpumatrix report -->"  # by which `report` knows its own file
_PYTHON = r".*\.py$"
_MOST_WORKERS = 16
_CLANG = ("4.2", "4.8", "11.1")  # the versions of GCC that Clang's notes claim
# Threads race for the counters, and a loop may well run more often than gcovr believes.
_DEFAULTS = {"gcov_ignore_parse_errors": ["negative_hits.warn_once_per_file"], "gcov_suspicious_hits_threshold": 0}
# Builds may differ in their #ifdefs, and in the files that they generate.
_MERGING = {"merge_mode_functions": "merge-use-line-min", "merge_mode_conditions": "fold"}
_PLACES = ("root", "search_paths", "gcov_objdir", "gcov_files", "json_base", "json_add_tracefile")
_cli: Any = import_module("gcovr.__main__")
_load_config = _cli.load_config


def for_session(
    source: str,
    tops: list[str],
    trees: list[str],
    counters: str,
    origins: dict[str, str],
    python: dict[str, Any],
    out: str,
) -> dict[str, Any]:
    """Writes coverage.json and coverage.xml into `out`. Returns their figures, and the thresholds that they miss."""
    os.chdir(source)
    files, thresholds = python["files"], python["thresholds"]
    notes = _put_notes_beside_counters(Path(counters), trees)
    config = _load_config(Namespace(root=source)) if notes or os.environ.get("GPUMATRIX_COVERAGE_BUILDS") else {}
    thresholds.update({key: config.pop(key) for key in list(config) if key.startswith("fail_under_")})
    if notes:
        root = re.escape(os.path.realpath(config.get("root", source)))
        config.setdefault("filter", [import_module("gcovr.options").FilterOption(f"{root}/")])
        files += _read_counters(Path(counters), notes, source, tops, _without_places(config))
    for file in files:
        file["file"] = _in_source(file["file"], source, origins)
        for line in file["lines"]:
            line.pop("gcovr/md5", None)  # with it, gcovr refuses to merge a path that has two contents
    inside = [file for file in files if not file["file"].startswith("../")]
    version = import_module("gcovr.formats.json.versions").JSON_FORMAT_VERSION
    Path(f"{counters}.json").write_text(json.dumps({"gcovr/format_version": version, "files": inside}))
    figures = _merge([f"{counters}.json"], Path(out, "coverage.xml"), ["--json", f"{out}/coverage.json"])
    merged = _read(f"{out}/coverage.json")
    Path(out, "coverage.json").write_text(json.dumps({**merged, _THRESHOLDS: thresholds}))
    missed = list(_missed_thresholds([f"{out}/coverage.json"], thresholds))
    return {**figures, "thresholds": list(map(_name_of, thresholds)), "missed": missed}


def for_report(files: dict[str, str], to_judge: dict[str, list[str]], xml: str) -> dict[str, Any]:
    """Merges sessions' coverage.json files, each with the folder that goes before its paths.

    Returns the figures, which of the sessions in `to_judge` have run no line, and what the others miss.
    """
    with tempfile.TemporaryDirectory() as scratch:
        figures = _merge([_below(folder, file, scratch) for file, folder in files.items()], Path(xml))
    declaration, _, rest = Path(xml).read_bytes().partition(b"\n")
    Path(xml).write_bytes(b"\n".join([declaration, _MARK, rest]))
    without_lines, missed = [], {}
    for session, own in to_judge.items():
        if _summary(own)["line_covered"]:
            thresholds = {key: value for file in own for key, value in _read(file).get(_THRESHOLDS, {}).items()}
            missed[session] = list(_missed_thresholds(own, thresholds))
        else:
            without_lines.append(session)
    return {**figures, "without_lines": without_lines, "missed": missed}


def _below(folder: str, file: str, scratch: str) -> str:
    """Returns a coverage.json like this one, whose paths start with the folder."""
    if not folder:
        return file
    content = _read(file)
    for entry in content["files"]:
        entry["file"] = os.path.join(folder, entry["file"])
    with tempfile.NamedTemporaryFile("w", dir=scratch, delete=False) as moved:
        json.dump(content, moved)
    return moved.name


def _gcovr(config: dict[str, Any], *arguments: str) -> int:
    _cli.load_config = lambda _: {**_MERGING, **config}
    return int(_cli.main(list(arguments)))


def _require(status: int) -> None:
    if status:
        sys.exit(f"gcovr exited with status {status}")


def _without_places(config: dict[str, Any]) -> dict[str, Any]:
    """Leaves out where the user's own runs of gcovr find their data, and which reports they write."""
    output = import_module("gcovr.options").OutputOrDefault
    kept = {key: value for key, value in config.items() if not isinstance(value, output)}
    return {key: value for key, value in kept.items() if key not in _PLACES and not key.endswith(("_pretty", "keep"))}


# Reading the counters


def _put_notes_beside_counters(counters: Path, trees: list[str]) -> list[Path]:
    """Copies the compiler's notes to the counters, also those of objects that never ran. Returns the copies."""
    ran = {Path("/", path.relative_to(counters)).with_suffix(".gcno") for path in counters.rglob("*.gcda")}
    built = {path for tree in trees for path in Path(tree).resolve().rglob("*.gcno") if _is_still_built(path)}
    copies = []
    for original in filter(Path.exists, ran | (built - {path.resolve() for path in ran}) if ran else ()):
        copy = counters / original.relative_to("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original, copy)
        copies.append(copy)
    return copies


def _is_still_built(notes: Path) -> bool:
    """A build leaves the notes of a file that it no longer compiles. CMake's Makefiles leave its object too."""
    compiled = notes.with_suffix(".o")
    target = next((each for each in notes.parents if each.suffix == ".dir" and (each / "build.make").exists()), None)
    if not target:
        return compiled.exists()
    lists = [each / "CMakeFiles/TargetDirectories.txt" for each in target.parents]
    has_target = any(f"/CMakeFiles/{target.name}\n" in _text(each) for each in lists if each.exists())
    is_named = f"/{target.name}/{compiled.relative_to(target)}" in _text(target / "build.make")
    return compiled.exists() and has_target and is_named


@lru_cache
def _text(path: Path) -> str:
    return os.fsdecode(path.read_bytes())


def _read_counters(
    counters: Path, notes: list[Path], source: str, tops: list[str], config: dict[str, Any]
) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for path in notes:
        data = path.with_suffix(".gcda")
        groups[_compiler_of(path)].append(str(data if data.exists() else path))
    compilers = _compilers_in_use(counters, notes)
    versions = {version for version, _ in groups}
    gcovs = {version: config.get("gcov_cmd") or _gcov_for(version, compilers) for version in versions}
    # gcovr's own threads would wait for each other's folder, and for the interpreter.
    workers = min(_MOST_WORKERS, len(os.sched_getaffinity(0)), len(notes))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        readings = [
            pool.submit(_read_objects, share, Path(folder or source), tops, {**config, "gcov_cmd": gcovs[version]})
            for (version, folder), paths in groups.items()
            for share in filter(None, (sorted(paths, key=os.path.getsize)[start::workers] for start in range(workers)))
        ]
        return [file for reading in readings for file in reading.result()]


def _read_objects(paths: list[str], folder: Path, tops: list[str], config: dict[str, Any]) -> list[dict[str, Any]]:
    """Reads the counters of objects that one compiler has made in that folder."""
    reload(import_module("gcovr.formats.gcov.read"))  # it remembers its first gcov
    with tempfile.TemporaryDirectory() as scratch:
        # gcov writes into its working folder, and gcovr tries the root as that.
        place = str(_stand_in_for(folder, tops, Path(scratch)))
        ours = {"root": place, "gcov_objdir": place, "search_paths": paths, "gcov_parallel": 1}
        _require(_gcovr({**_DEFAULTS, **config, **ours}, "--json", f"{scratch}/.gpumatrix.json"))
        files = _read(f"{scratch}/.gpumatrix.json")["files"]
        return [{**file, "file": os.path.realpath(os.path.join(place, file["file"]))} for file in files]


def _compiler_of(notes: Path) -> tuple[str, str]:
    """Returns the version of GCC that has written the notes, and the folder in which it ran, if it tells that."""
    with notes.open("rb") as file:
        header = file.read(4200)
    code = header[4:8][::-1].decode("ascii")  # such as B53* for 15.3, and 408* for 4.8
    major = int(code[0]) if code[0].isdecimal() else 10 * (ord(code[0]) - ord("A")) + int(code[1])
    folder = header[20 if major >= 12 else 16 :].partition(b"\0")[0]
    return f"{major}.{code[2]}", os.fsdecode(folder) if folder.startswith(b"/") and os.path.isdir(folder) else ""


def _stand_in_for(folder: Path, tops: list[str], scratch: Path) -> Path:
    """Makes a folder from which a relative path leads where it does from the compiler's, within the `tops`."""
    for original in (*reversed(folder.parents), folder):
        copy = scratch / original.relative_to("/")
        if copy.is_symlink():
            copy.unlink()
        copy.mkdir(exist_ok=True)
        is_inside = any(original.resolve().is_relative_to(os.path.realpath(top)) for top in tops)
        for name in os.listdir(original) if is_inside else ():
            if not name.endswith((".gcov", ".gcov.json.gz")):
                (copy / name).symlink_to(original / name)
    return copy


def _compilers_in_use(counters: Path, notes: list[Path]) -> list[str]:
    folders = {Path("/", folder) for path in notes for folder in path.relative_to(counters).parents}
    caches = [folder / "CMakeCache.txt" for folder in folders if (folder / "CMakeCache.txt").is_file()]
    text = "".join(map(_text, caches))
    of_cmake = re.findall(r"^CMAKE_(?:C|CXX|Fortran)_COMPILER:\w+=(.+)", text, re.MULTILINE)
    return [*of_cmake, *filter(None, map(os.environ.get, ("CC", "CXX", "FC")))]


def _gcov_for(version: str, compilers: Iterable[str]) -> str:
    """Finds the gcov of that GCC, beside the compilers or on PATH. No other version can read its files."""
    found = filter(None, (shutil.which(compiler.split()[0]) for compiler in compilers))
    folders = dict.fromkeys([*(os.path.dirname(os.path.realpath(each)) for each in found), *os.get_exec_path()])
    programs = [path for folder in folders for path in sorted(glob.glob(f"{glob.escape(folder)}/*cov*"))]
    for path in programs:
        if re.search(r"[/-]gcov(-[\d.]+)?$", path) and _version_of(path) == version:
            return shlex.quote(path)
    for path in programs if version in _CLANG else ():
        if re.search(r"/llvm-cov(-[\d.]+)?$", path):
            return f"{shlex.quote(path)} gcov"
    wanted = "llvm-cov, for Clang" if version in _CLANG else f"the gcov of GCC {version}"
    sys.exit(f"ERROR: the environment lacks {wanted}; install it, or name it as gcov-executable in gcovr.cfg")


def _version_of(gcov: str) -> str | None:
    said = subprocess.run([gcov, "--version"], capture_output=True, text=True, errors="replace").stdout
    found = re.search(r"\) (\d+\.\d+)", said)
    return found and found[1]


def _in_source(path: str, source: str, origins: dict[str, str]) -> str:
    for copy, original in origins.items():
        if Path(path).is_relative_to(os.path.realpath(copy)):
            path = original + path[len(os.path.realpath(copy)) :]
    return os.path.relpath(os.path.realpath(path), os.path.realpath(source))


# Merging and judging


def _adding(files: Iterable[str]) -> list[str]:
    return [f"--json-add-tracefile={glob.escape(file)}" for file in files]


def _summary(files: list[str], *arguments: str) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile() as summary:
        _require(_gcovr({}, *_adding(files), *arguments, "--json-summary", summary.name))
        return _read(summary.name)


def _merge(files: list[str], xml: Path, more: Iterable[str] = ()) -> dict[str, Any]:
    summary = _summary(files, "--cobertura-pretty", "--cobertura", str(xml), *more)
    is_compiled = any(file["line_covered"] for file in summary["files"] if not re.match(_PYTHON, file["filename"]))
    return {"covered": summary["line_covered"], "lines": summary["line_total"], "has_compiled_code": is_compiled}


def _name_of(threshold: str) -> str:
    return "coverage.py's fail_under" if threshold == "fail_under" else f"gcovr's {threshold.replace('_', '-')}"


def _missed_thresholds(files: list[str], thresholds: dict[str, Any]) -> Iterator[str]:
    for key, least in thresholds.items():
        if key == "fail_under":
            (least, precision), summary = least, _summary(files, "--filter", _PYTHON)
            size = summary["line_total"] + summary["branch_total"]
            total = 100 * (summary["line_covered"] + summary["branch_covered"]) / size if size else 100
            is_missed = import_module("coverage.results").should_fail_under(total, least, precision)
        else:
            decisions = ["--decisions"] if key == "fail_under_decision" else []
            summary = _summary(files, "--exclude", _PYTHON, *decisions)
            if least and not summary["line_total"]:
                yield f"no line of compiled code was measured, and {_name_of(key)} asks for {least:g}%"
                continue
            total = summary[f"{key.rpartition('_')[2]}_percent"]
            is_missed = total is not None and total < least
        if is_missed:
            yield f"coverage is {total:.2f}%, and {_name_of(key)} asks for {least:g}%"


def _read(path: str) -> dict[str, Any]:
    return dict(json.loads(Path(path).read_bytes()))


if __name__ == "__main__":
    gc.set_threshold(100_000)  # gcovr makes an object of each line and branch
    function, path = sys.argv[1:]
    answer = globals()[function](**_read(path))
    Path(path).write_text(json.dumps(answer))

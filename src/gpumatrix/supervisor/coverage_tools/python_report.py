"""Has coverage.py merge the data of Python processes. It runs on the environment's Python, which can parse their code.

Its arguments are a function of this file, and the path of a JSON file with that function's arguments. The answer
replaces that file.
"""

from __future__ import annotations

import gc
import json
import os
import sys
import warnings
from argparse import Namespace
from collections import defaultdict
from glob import escape, glob
from importlib import import_module
from typing import Any

# Where coverage.py's configuration names the place of each report that has a default one.
_PLACES = {"xml": "xml:output", "json": "json:output", "lcov": "lcov:output", "html": "html:directory"}
_SUPERVISOR = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))  # its plugins run in the measured processes


def for_session(folders: list[str], pinned: str, sources: list[str]) -> dict[str, Any]:
    """Returns the files that --coverage has measured, in gcovr's format, and the configuration's `fail_under`."""
    sys.path.append(pinned)
    coverage = import_module("coverage")
    files, thresholds = [], {}
    for folder in folders:
        settings = _enter(folder)
        merged = coverage.Coverage(f"{folder}/data", config_file=settings["config"] or False)
        merged.combine([folder])
        if settings["is_whole_source"]:
            _add_unimported(merged, sources)
        analysed = _analysed(merged, folder)
        for name, found in analysed.items():
            files.append({"file": os.path.abspath(name), "lines": _lines(merged, name, found), "functions": []})
        has_run = any(found["summary"]["covered_lines"] for found in analysed.values())
        if merged.config.fail_under and has_run and not settings["is_own"]:  # the user's own --cov has been judged
            thresholds["fail_under"] = [merged.config.fail_under, merged.config.precision]
    return {"files": files, "thresholds": thresholds}


def _add_unimported(merged: Any, sources: list[str]) -> None:
    """Adds the files that never ran. coverage.py does not look for them below a folder without an __init__.py."""
    data = merged.get_data()
    if any(map(data.lines, data.measured_files())):
        measured = set(map(os.path.realpath, data.measured_files()))
        data.touch_files(sorted(filter(os.path.isfile, set(map(os.path.realpath, sources)) - measured)))
        _omit(merged, merged.config.run_omit or [])


def _omit(merged: Any, patterns: list[str]) -> None:
    merged.set_option("report:omit", [*(merged.get_option("report:omit") or ()), *patterns])


def _lines(merged: Any, name: str, found: dict[str, Any]) -> list[dict[str, Any]]:
    missing = set(found["missing_lines"])
    statements = missing.union(found["executed_lines"])
    if len(statements) != found["summary"]["num_statements"]:  # older versions also list docstrings as executed
        statements = merged.analysis2(os.path.abspath(name))[1]
    arcs = {tuple(arc): 0 for arc in found.get("missing_branches", ())}
    arcs.update({tuple(arc): 1 for arc in found.get("executed_branches", ())})
    branches = defaultdict(list)
    for (line, _), count in sorted(arcs.items()):
        branches[line].append({"count": count, "source_block_id": 0, "fallthrough": False, "throw": False})
    return [{"line_number": line, "count": int(line not in missing), "branches": branches[line]} for line in statements]


def for_own_cov(folders: list[str], out: str, is_share: bool) -> dict[str, Any]:
    """Has pytest-cov write the reports that the user asked for, from all ranks and attempts. Returns its total."""
    options = Namespace(**_enter(folders[0])["options"])
    appends, options.cov_append = options.cov_append, True
    os.environ["COVERAGE_FILE"] = f"{folders[0]}/data"
    for number, path in enumerate(path for each in folders[1:] for path in glob(f"{escape(each)}/data.*")):
        os.rename(path, f"{folders[0]}/data.{number}")
    warnings.filterwarnings("ignore", r".*\((module-not-\w+|no-data-collected)\)")  # of this process
    controller = import_module("pytest_cov.plugin").CovPlugin(options, None).cov_controller
    controller.finish()
    merged = controller.cov
    _omit(merged, [f"{_SUPERVISOR}/*"])
    if isinstance(reports := controller.cov_report, dict):
        _lead_out_of_checkout(reports, merged, out)
    files = _analysed(merged, folders[0])
    total = controller.summary(sys.stdout) if files else 0
    if files:
        os.replace(merged.get_data().data_filename(), f"{out}/.coverage")
    return {
        "total": total,
        "least": options.cov_fail_under or 0,
        "precision": merged.config.precision if vars(options).get("cov_precision") is None else options.cov_precision,
        "appends": appends,
        "files": {name: _size_and_gaps(found) for name, found in files.items()} if is_share else {},
    }


def _lead_out_of_checkout(reports: dict[str, str | None], merged: Any, out: str) -> None:
    """Puts each report into the launch's folder, unless its option names a place."""
    for kind in [kind for kind, place in reports.items() if not place]:
        if kind in _PLACES:
            reports[kind] = os.path.join(out, os.path.basename(os.path.normpath(merged.get_option(_PLACES[kind]))))
        elif kind == "annotate":
            reports[kind] = os.path.join(out, kind)
    for kind in ("markdown", "markdown-append"):
        if reports.get(kind) == "coverage.md":  # pytest-cov fills in this default itself
            reports[kind] = os.path.join(out, "coverage.md")


def _size_and_gaps(found: dict[str, Any]) -> dict[str, Any]:
    size = found["summary"]["num_statements"] + found["summary"].get("num_branches", 0)
    branches = [f"{start}->{end}" for start, end in found.get("missing_branches", ())]
    return {"size": size, "missing": [*map(str, found["missing_lines"]), *branches]}


def _enter(folder: str) -> dict[str, Any]:
    """Goes to where the processes of that folder have measured from, and returns their settings."""
    settings = _read(f"{folder}/settings.json")
    os.chdir(settings["cwd"])
    sys.path.append(settings["cwd"])  # for a project's own plugin
    return settings


def _analysed(merged: Any, folder: str) -> dict[str, Any]:
    """Returns what coverage.py's JSON report has of each file."""
    try:
        merged.json_report(outfile=f"{folder}/report.json", ignore_errors=True)
    except import_module("coverage").CoverageException as error:
        if "No data to report" not in str(error):
            raise
        return {}
    return dict(_read(f"{folder}/report.json")["files"])


def _read(path: str) -> dict[str, Any]:
    with open(path, "rb") as file:
        return dict(json.load(file))


if __name__ == "__main__":
    gc.set_threshold(100_000)  # parsing the source makes many objects, and little garbage
    function, path = sys.argv[1:]
    answer = globals()[function](**_read(path))
    with open(path, "w") as file:
        json.dump(answer, file)

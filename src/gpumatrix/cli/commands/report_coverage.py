"""Has gcovr merge the sessions' coverage for `report`, and judge what no run or shard could judge alone."""

import json
import os
import subprocess
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gpumatrix.environment.conda import tools
from gpumatrix.errors import ExitCode, GpumatrixError, Unavailable
from gpumatrix.results import Record, Verdict
from gpumatrix.results.coverage import describe
from gpumatrix.results.runs.collect import CollectedResults
from gpumatrix.store.locks import using
from gpumatrix.store.paths import PACKAGE, write_whole


def merge_coverage(found: CollectedResults, xml: Path) -> tuple[list[Record], str]:
    """Writes the file. Returns the records, red where coverage is missing or too low, and a line of figures."""
    present = {name: [str(path) for path in paths if path.is_file()] for name, paths in found.coverage.items()}
    lacking = [name for name in present if len(present[name]) < len(found.coverage[name])]
    errors = dict.fromkeys(lacking, "it ran with --coverage, but a run or a shard of it has left no coverage.json")
    judged = found.fully_measured.union(each.session for each in found.records if _has_all_shards(each))
    to_judge = {name: own for name, own in present.items() if name in judged and name not in lacking}
    folders = _project_folders([each for each in found.records if present.get(each.session)])
    files = {file: folders[name] for name, own in present.items() for file in own}
    missed, figures = {}, "no coverage was found"
    try:
        if files:
            merged = _merge(files, to_judge, xml)
            figures = f"{describe(merged['covered'], merged['lines'])}, in {xml}"
            missed = {name: each for name, each in merged["missed"].items() if name in found.fully_measured}
            missed |= {name: ["no line of the source has run"] for name in merged["without_lines"]}
    except GpumatrixError as error:  # the other reports are still due
        errors = dict.fromkeys(present, str(error))
    records = []
    for record in found.records:
        if problem := errors.get(record.session):
            record = _red(record, problem, ExitCode.ENVIRONMENT)
        elif shortfalls := [each for each in missed.get(record.session, []) if each not in (record.error or "")]:
            where = "in all shards together" if record.shard else "in all runs together"
            record = _red(record, f"{where}, {'; '.join(shortfalls)}", ExitCode.FAILED)
        records.append(record)
    return records, figures


def _has_all_shards(record: Record) -> bool:
    is_settled = not any(launch.is_unsettled for launch in record.launches)
    return bool(record.shard) and record.settings.filter is None and is_settled


def _project_folders(records: list[Record]) -> dict[str, str]:
    """Returns by session the folder that keeps its project's files apart from those of the others, if there are any."""
    folders = {each.session: os.path.join(each.source.project, each.source.subfolder) for each in records}
    return folders if len(set(folders.values())) > 1 else dict.fromkeys(folders, "")


def _red(record: Record, error: str, exit_code: ExitCode) -> Record:
    if record.exit_code:
        return replace(record, notes=[*record.notes, error])
    verdict: Verdict = "failed" if exit_code == ExitCode.FAILED else "incomplete"
    return replace(record, verdict=verdict, exit_code=exit_code, error=error)


def _merge(files: dict[str, str], to_judge: dict[str, list[str]], xml: Path) -> dict[str, Any]:
    with using(tools.prefix("gcovr")) as prefix, TemporaryDirectory() as scratch:
        with redirect_stdout(sys.stderr):
            tools.install("gcovr")
        call, merged = Path(scratch, "call.json"), Path(scratch, "coverage.xml")
        call.write_text(json.dumps({"files": files, "to_judge": to_judge, "xml": str(merged)}))
        script = PACKAGE / "supervisor/coverage_tools/gcovr_report.py"
        command = [f"{prefix}/bin/python", "-I", str(script), "for_report", str(call)]
        ended = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if ended.returncode:
            said = [line for line in ended.stderr.splitlines() if "Error: " in line] or [ended.stderr.strip()]
            raise Unavailable(f"gcovr cannot merge the coverage.json files ({said[-1]:.200}); fetch them again")
        write_whole(xml, merged.read_text(encoding="utf-8"))
        return dict(json.loads(call.read_bytes()))

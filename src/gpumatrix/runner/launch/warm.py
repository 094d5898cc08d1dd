"""Decides whether an attempt may start warm, and says how it did. supervisor/warm/ does the rest."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from gpumatrix.matrix import Launch
from gpumatrix.results import AttemptResult
from gpumatrix.runner.launch.context import LaunchContext
from gpumatrix.store.paths import digest, remove
from gpumatrix.supervisor.protocol import Job, Warm
from gpumatrix.verdict.attempt.state import AttemptState

TURNED_OFF = "warm start is turned off"


def allow_warm_start(job: Job, context: LaunchContext, launch: Launch) -> None:
    if not launch.framework.is_python or _objection(job, launch):
        return
    plan, workspace = context.session.plan, context.workspace
    name = digest(workspace.tree.name, plan.session.name, plan.device, launch.name, launch.program)
    is_narrowed = job["selection_file"] or job["list_only"] or context.run_context.options.filter is not None
    job["warm"] = Warm(
        plans=str(workspace.bytecode / "imports" / name), servers="", runs_all_tests=not is_narrowed, why_not=None
    )


def _objection(job: Job, launch: Launch) -> str | None:
    if not launch.warm:
        return TURNED_OFF
    if job["sanitizer"] or job["debugged_rank"] is not None or job["prompt"] or job["wrappers"]:
        return "a sanitizer, a debugger or a wrapper needs processes of its own"
    return None


def why_void(state: AttemptState) -> str | None:
    """Says why a warm process could not go on, if the attempt has ended for that."""
    doubts = [reason for each in state.warm_starts if each["is_void"] for reason in each["why_fresh"]]
    return doubts[0] if doubts and state.whole and state.stop_reason != "cancelled" else None


def files_in(job: Job, out: Path) -> set[Path]:
    return set(out.rglob("*")) if "warm" in job else set()


def start_afresh(job: Job, void: AttemptState, why: str, made: Iterable[Path]) -> None:
    """Prepares the job for its second start, without the logs of the first and the files that it has `made`."""
    job["warm"] = {**job["warm"], "why_not": why}
    of_inner = filter(None, (each["log"] for each in void.inner.by_id.values()))
    logs = [Path(job["log"], file) for file in [*(log["file"] for log in void.logs.values()), *of_inner]]
    for path in filter(os.path.lexists, [*logs, *made]):
        remove(path)


def notes_on_void(void: AttemptState, fresh: AttemptState, why: str) -> list[str]:
    notes = [f"its processes were started again, afresh, because {why}"]
    passed_now = {test for _, test in void.problems} - {test for _, test in fresh.problems}
    return notes + [f"{test} had failed before that" for test in sorted(filter(None, passed_now))]


def with_warm_start(result: AttemptResult, job: Job, launch: Launch, state: AttemptState) -> AttemptResult:
    if not launch.framework.is_python:
        return result
    reasons = [_objection(job, launch), *(reason for each in state.warm_starts for reason in each["why_fresh"])]
    is_warm = any(each["forks"] for each in state.warm_starts)
    why_fresh = list(dict.fromkeys(filter(None, reasons))) or (None if is_warm else ["it imports no installed package"])
    return replace(result, warm=is_warm, why_fresh=why_fresh)

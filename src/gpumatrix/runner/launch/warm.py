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

_FORMAT = 2  # of the plans. Those of another are not read.
TURNED_OFF = "warm start is turned off"


def allow_warm_start(job: Job, context: LaunchContext, launch: Launch) -> None:
    if not launch.framework.is_python or _objection(job, launch):
        return
    plan, workspace = context.session.plan, context.workspace
    name = digest(_FORMAT, workspace.tree.name, plan.session.name, plan.device, launch.name, launch.program)
    is_narrowed = job["selection_file"] or job["list_only"] or context.run_context.options.filter is not None
    job["warm"] = Warm(
        plans=str(workspace.bytecode / "imports" / name),
        servers="",
        runs_all_tests=not is_narrowed,
        has_long_plans=launch.warm_first_test and not is_narrowed,
        why_not=None,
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


def carry_over(void: AttemptState, fresh: AttemptState, why: str) -> None:
    """A test that had failed before the doubt has failed, as it would have without a second start."""
    fresh.notes.append(f"its processes were started again, afresh, because {why}")
    for (rank, test), problems in void.problems.items():
        if test and test in void.ranks[rank].endings and (rank, test) not in fresh.problems:
            fresh.problems[rank, test], fresh.ranks[rank].endings[test] = problems, void.ranks[rank].endings[test]
            fresh.ended_before[rank, test] = void.ended_before[rank, test]
            fresh.came_during[rank, test] = void.came_during[rank, test]
            fresh.notes.append(f"{test} had failed before that")


def with_warm_start(result: AttemptResult, job: Job, launch: Launch, state: AttemptState) -> AttemptResult:
    if not launch.framework.is_python:
        return result
    reasons = [_objection(job, launch), *(reason for each in state.warm_starts for reason in each["why_fresh"])]
    is_warm = any(each["forks"] for each in state.warm_starts)
    why_fresh = list(dict.fromkeys(filter(None, reasons))) or (None if is_warm else ["it imports no installed package"])
    return replace(result, warm=is_warm, why_fresh=why_fresh)

"""The verdict on one session, and its exit code."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from gpumatrix.errors import ExitCode, GpumatrixError
from gpumatrix.matrix import Launch
from gpumatrix.plan.options import Options
from gpumatrix.plan.placement import Plan
from gpumatrix.results import LaunchResult, Share, Verdict
from gpumatrix.results.runs.evidence import with_evidence_required
from gpumatrix.verdict.unchecked import with_unchecked_skipped


@dataclass(frozen=True)
class SessionFacts:
    """All that became of a session."""

    results: Mapping[str, LaunchResult] = field(default_factory=dict)  # of the launches that were started
    machine_faults: Mapping[str, str] = field(default_factory=dict)  # by the launch that they kept from a verdict
    error: GpumatrixError | None = None  # the first that kept some launch from running
    cluster_fault: str | None = None  # why the running launches were cancelled
    shard: int | None = None
    signal: int | None = None  # that ended the run
    why_cancelled: str = "the run was interrupted"
    write_error: GpumatrixError | None = None  # its reports could not be written


@dataclass(frozen=True)
class SessionVerdict:
    verdict: Verdict
    exit_code: int
    error: GpumatrixError | None
    launches: list[LaunchResult]


def judge_session(plan: Plan, options: Options, facts: SessionFacts) -> SessionVerdict:
    launches = [launch_result(plan, launch, facts) for launch in plan.session.launches]
    if options.filter is not None and (any(launch.cases for launch in launches) or _goes_on_elsewhere(plan, options)):
        launches = [_excuse_filtered(launch) for launch in launches]
    launches = with_unchecked_skipped(plan, options, launches, is_whole_session=not _goes_on_elsewhere(plan, options))
    if not (
        _goes_on_elsewhere(plan, options) or any(each.narrowing.is_evidence_elsewhere for each in plan.session.launches)
    ):
        launches = with_evidence_required(launches, plan.session.transport)
    exit_code = _exit_code(plan, launches, options, facts)
    return SessionVerdict(_verdict(launches, exit_code), exit_code, facts.write_error or facts.error, launches)


def launch_result(plan: Plan, launch: Launch, facts: SessionFacts) -> LaunchResult:
    """Returns what the session's record says of a launch, whether it ran or not."""
    result = facts.results.get(launch.name) or LaunchResult(launch.name, launch.ranks, "cancelled", kind=launch.kind)
    result = replace(result, shard=facts.shard)
    if (spread := launch.narrowing.spread) and not result.share:
        result = replace(result, share=Share(list(spread.fractions), tests=[]))
    if reason := plan.why_not_run(launch):
        return replace(result, status="skipped", reason=reason, left_out=plan.misses(launch))
    if fault := facts.machine_faults.get(launch.name):  # whatever the launch showed, it is no verdict on the tests
        return replace(result, status="cancelled", reason=fault, cases=[], cause=None, rank=None, test=None)
    if result.status == "cancelled" and facts.cluster_fault and launch.name in facts.results:
        return replace(result, reason=facts.cluster_fault)
    if result.status == "cancelled" and not result.reason:
        return replace(result, reason="an error kept it from running" if facts.error else facts.why_cancelled)
    return result


def _goes_on_elsewhere(plan: Plan, options: Options) -> bool:
    """Says whether other shards have launches or tests of this session.

    Only `report` can then tell that a filter selects nothing.
    """
    return bool(options.division and options.division.has_other_shards(plan.session.name))


def _excuse_filtered(launch: LaunchResult) -> LaunchResult:
    """--filter may leave a launch without a case, as long as it leaves some other launch one."""
    if launch.cause != "nothing-ran" or launch.cases:
        return launch
    return replace(launch, status="skipped", reason="--filter selects none of its cases", cause=None, failures=[])


def _exit_code(plan: Plan, launches: list[LaunchResult], options: Options, facts: SessionFacts) -> int:
    if facts.write_error:
        return int(facts.write_error.exit_code)
    if facts.signal:
        return 128 + facts.signal
    if facts.error and facts.error.exit_code == ExitCode.ENVIRONMENT and _a_test_failed(launches, options):
        return ExitCode.FAILED.value  # another machine would not make it green
    if facts.error:
        return int(facts.error.exit_code)
    statuses = {launch.status for launch in launches}
    if "failed" in statuses:
        return ExitCode.FAILED.value
    left_out = any(launch.left_out for launch in launches)
    if "cancelled" in statuses or (left_out and (plan.has_broken_driver or not options.allow_skips)):
        return ExitCode.ENVIRONMENT.value
    return ExitCode.PASSED.value


def _a_test_failed(launches: list[LaunchResult], options: Options) -> bool:
    """Says whether a launch has truly failed. The cases that --filter selects may be in one that could not run."""
    judged = launches if options.filter is None else map(_excuse_filtered, launches)
    return any(launch.status == "failed" for launch in judged)


def _verdict(launches: list[LaunchResult], exit_code: int) -> Verdict:
    if exit_code in (ExitCode.FAILED, ExitCode.BUILD):
        return "failed"
    ran = any(launch.status == "passed" or launch.failures for launch in launches)  # a waiver may expect those
    return "passed" if exit_code == ExitCode.PASSED and ran else "incomplete"

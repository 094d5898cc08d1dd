"""Keeps a launch from passing for checked when its sanitizer has seen nothing of it."""

from dataclasses import replace

from gpumatrix.plan.options import NO_SANITIZER, Options
from gpumatrix.plan.placement import Plan
from gpumatrix.results import LaunchResult
from gpumatrix.results.record import CHECKED_BY


def with_unchecked_skipped(
    plan: Plan, options: Options, results: list[LaunchResult], is_whole_session: bool
) -> list[LaunchResult]:
    """Makes skips of the launches that have passed unchecked. They are left out if none of the session was checked."""
    chosen = None if options.sanitize == NO_SANITIZER else options.sanitize
    tools = {launch.name: chosen or launch.sanitize for launch in plan.session.launches}
    checked = {each.name for each in results if f"{CHECKED_BY} {tools[each.name]}" in each.notes}
    is_vain = is_whole_session and not checked and all(each.status in ("passed", "skipped") for each in results)
    is_left_to_report = not (is_whole_session or options.allow_skips)

    def judged(result: LaunchResult) -> LaunchResult:
        if result.status != "passed" or not tools[result.name] or result.name in checked:
            return result
        reason = f"not checked by {tools[result.name]}, because it used no GPU; its tests passed"
        return replace(result, status="skipped", reason=reason, left_out=is_vain, unchecked=is_left_to_report or None)

    return [judged(result) for result in results]

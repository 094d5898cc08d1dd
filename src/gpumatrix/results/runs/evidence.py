"""Keeps a session from passing under a transport's name when none of its launches has shown that transport."""

from collections.abc import Sequence
from dataclasses import replace

from gpumatrix.results.record import Failure, LaunchResult


def with_evidence_required(launches: Sequence[LaunchResult], transport: str | None) -> list[LaunchResult]:
    """Fails the launches that have left the evidence to others, if no other has it and none has failed."""
    if any(launch.has_evidence or launch.status in ("failed", "cancelled") for launch in launches):
        return list(launches)
    failure = Failure(
        "transport",
        f"its tests passed, but no launch of the session printed the evidence of {transport or 'its transport'}",
        remedy="Run it together with a launch that prints the evidence.",
    )
    return [
        replace(launch, status="failed", cause=failure.cause, failures=[failure])
        if launch.status == "passed" and launch.has_evidence is False
        else launch
        for launch in launches
    ]

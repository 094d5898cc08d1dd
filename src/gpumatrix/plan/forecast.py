"""Works out how long a session's launches should take on a host, and how long they should hold its GPUs."""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gpumatrix.errors import plural
from gpumatrix.machine.host import Host
from gpumatrix.matrix import Launch
from gpumatrix.plan.options import Options
from gpumatrix.plan.placement import Plan

_ROUNDING = 1e-6


@dataclass(frozen=True)
class Forecast:
    seconds: float
    gpu_hours: float
    gpus: int  # that it counts on
    unknown: int  # launches that it leaves out, since nothing tells their time

    def __str__(self) -> str:
        text = _in_words(self.seconds)
        if self.gpus:
            text += f" on {plural(self.gpus, 'GPU')}, {self.gpu_hours:.1f} GPU-hours"
        return f"{text}, without {plural(self.unknown, 'launch')} of unknown time" if self.unknown else text


class _Piece(NamedTuple):
    seconds: float
    fraction: float  # of the machine


def forecast(plan: Plan, host: Host, options: Options, durations: Mapping[str, float]) -> Forecast | None:
    """Leaves out the build. `durations` are those of the history. A host without GPUs is taken to have enough."""
    is_for_here = bool(plan.launches)
    launches = plan.launches or plan.session.unwaived
    device = plan.device if is_for_here else "gpu"
    gpus = 0 if device != "gpu" else len(plan.gpus) if is_for_here else plan.session.gpus
    times = [(launch, _seconds(plan, launch, device, options, durations)) for launch in launches]
    pieces = []
    for launch, seconds in times:
        if seconds is not None:
            fraction = 1 if _runs_alone(launch, options) else _fraction(launch, gpus, host.cores)
            parts = int(1 / fraction + _ROUNDING)
            parts = min(parts, launch.split) if isinstance(launch.split, int) else parts
            pieces += [_Piece(seconds / parts, fraction)] * parts
    if not pieces:
        return None
    held = sum(seconds * _gpus_held(launch, gpus, options) for launch, seconds in times if seconds)
    unknown = sum(seconds is None for _, seconds in times)
    return Forecast(round(_packed(pieces, options.jobs), 1), round(held / 3600, 3), gpus, unknown)


def _seconds(plan: Plan, launch: Launch, device: str, options: Options, durations: Mapping[str, float]) -> float | None:
    name = f"{plan.session.name}/{launch.name}"
    timing, spread = options.timings.get(name), launch.narrowing.spread
    seconds = durations.get(f"{name}/{device}", timing.seconds if timing else launch.expected_time)
    return seconds and seconds * options.repeat * (spread.fractions[spread.own] if spread else 1)


def _runs_alone(launch: Launch, options: Options) -> bool:
    has_own_container = options.runtime in (None, "docker") and not options.cluster
    return launch.exclusive or (launch.isolated and not has_own_container)


def _gpus_held(launch: Launch, gpus: int, options: Options) -> int:
    return gpus if launch.gpus and _runs_alone(launch, options) else min(launch.gpus, gpus)


def _fraction(launch: Launch, gpus: int, cores: int) -> float:
    return min(1, launch.gpus / gpus if launch.gpus and gpus else launch.processes / cores)


def _packed(pieces: list[_Piece], most_at_once: int | None) -> float:
    """Returns the end of the last piece. As in a run, the largest that fits starts first."""
    waiting = sorted(pieces, key=lambda piece: -piece.seconds * piece.fraction)
    running: list[tuple[float, float]] = []  # each piece's end and fraction
    now, free = 0.0, 1 + _ROUNDING
    while waiting:
        has_room = not most_at_once or len(running) < most_at_once
        if has_room and (piece := next((each for each in waiting if each.fraction <= free), None)):
            waiting.remove(piece)
            heapq.heappush(running, (now + piece.seconds, piece.fraction))
            free -= piece.fraction
        else:
            now, fraction = heapq.heappop(running)
            free += fraction
    return max(running)[0]


def _in_words(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"

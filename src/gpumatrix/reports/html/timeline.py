"""Arranges the attempts of launches on their GPUs, and adds up how much of the GPUs' time they used."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpumatrix.machine.gpus import on_node
from gpumatrix.results import AttemptResult, LaunchResult, Record

MOST_ATTEMPTS = 200  # of one launch; with more, it is one bar
_Span = tuple[float, float]  # Unix times


@dataclass(frozen=True)
class Bar:
    """A launch on the timeline, or one of its attempts."""

    record: Record
    launch: LaunchResult
    started: float  # Unix time
    seconds: float
    state: str  # the launch's status, or that of the attempt
    detail: str  # says which attempt it is
    devices: list[str]
    nodes: list[str] | None


class Utilisation(NamedTuple):
    """How much of the GPUs' time was used.

    A GPU counts from the first start to the last end among the launches that could have got it.
    """

    share: float
    busy: float  # seconds, added up over the GPUs
    available: float
    devices: int
    are_slots: bool


class Timeline:
    """A lane of bars for each GPU, slot or CPU, and several lanes where its launches overlap."""

    def __init__(self, bars: list[Bar], windows: dict[str, _Span], utilisation: Utilisation | None) -> None:
        self._begin = min((bar.started for bar in bars), default=0)
        self.seconds = max([0.001, *(bar.started + bar.seconds - self._begin for bar in bars)])
        self.bar_count = len(bars)
        self.utilisation = utilisation
        devices: dict[str, list[list[Bar]]] = {name: [[]] for name in windows}  # an idle one has a lane too
        for bar in sorted(bars, key=lambda bar: bar.started):
            for name in bar.devices or [on_node(node, "CPU") for node in dict.fromkeys(bar.nodes or [""])]:
                self._add_to_a_lane(devices.setdefault(name, []), bar)
        names = sorted(devices, key=lambda name: [(len(part), part) for part in name.split(":")])
        self.lanes = [(name, lane) for name in names for lane in devices[name]]

    def left(self, bar: Bar) -> float:
        """Returns where the bar starts, in per cent of the timeline."""
        return 100 * (bar.started - self._begin) / self.seconds

    def width(self, bar: Bar) -> float:
        return 100 * bar.seconds / self.seconds

    def _add_to_a_lane(self, lanes: list[list[Bar]], bar: Bar) -> None:
        for lane in lanes:
            if not lane or self.left(lane[-1]) + self.width(lane[-1]) <= self.left(bar) + 0.1:
                lane.append(bar)
                return
        lanes.append([bar])


def timeline(records: list[Record]) -> Timeline:
    started = [(record, launch) for record in records for launch in record.launches if launch.started]
    bars = [bar for record, launch in started for bar in _bars(record, launch)]
    launches = [share for _, launch in started for share in _by_shard(launch)]
    windows = _windows(launches)
    return Timeline(bars, windows, _utilisation(launches, windows))


def _by_shard(launch: LaunchResult) -> list[LaunchResult]:
    """Takes apart a launch whose tests were spread over shards, since each had its own time and its own GPUs."""
    by_shard = defaultdict(list)
    for attempt in launch.attempts or ():
        if attempt.shard:
            by_shard[attempt.shard].append(attempt)
    shares = []
    for shard, attempts in by_shard.items():
        started, ended = min(each.started for each in attempts), max(each.started + each.seconds for each in attempts)
        share = replace(launch, shard=shard, attempts=attempts, started=started, seconds=ended - started)
        gpus = list(dict.fromkeys(gpu for attempt in attempts for gpu in attempt.gpus or ()))
        shares.append(replace(share, gpus=gpus, gpu_pool=attempts[0].gpu_pool))
    return shares or [launch]


def _bars(record: Record, launch: LaunchResult) -> Iterator[Bar]:
    attempts = launch.attempts or []
    if not 1 < len(attempts) <= MOST_ATTEMPTS:
        for share in _by_shard(launch):
            devices = _device_names(share.shard, share.gpus)
            yield Bar(record, launch, share.started or 0, share.seconds, launch.status, "", devices, launch.nodes)
        return
    failed = {failure.attempt for failure in launch.failures}
    retried = {failure.attempt for failure in launch.retried or ()}
    steady = {failure.test for failure in launch.failures}
    failed |= {failure.attempt for failure in launch.retried or () if failure.test in steady}
    failed_seeds = {seed for case in launch.cases if case.outcome == "failed" for seed in case.failed_seeds or ()}
    for number, attempt in enumerate(attempts, 1):
        if attempt.purpose == "diagnosis":
            state = "skipped"
        elif launch.status == "failed" and (number in failed or attempt.seed in failed_seeds):
            state = "failed"
        elif number in retried:
            state = "flaky"
        else:
            state = "passed" if launch.status == "failed" else launch.status
        devices = _devices(launch, attempt)
        yield Bar(record, launch, attempt.started, attempt.seconds, state, _detail(attempt), devices, attempt.nodes)


def _detail(attempt: AttemptResult) -> str:
    shard = attempt.shard and f"shard {attempt.shard}"
    parts = (shard, attempt.part and f"part {attempt.part}", attempt.seed and f"seed {attempt.seed}")
    return ", ".join(each for each in (*parts, attempt.purpose != "first" and attempt.purpose) if each)


def _devices(launch: LaunchResult, attempt: AttemptResult) -> list[str]:
    return _device_names(attempt.shard or launch.shard, launch.gpus if attempt.gpus is None else attempt.gpus)


def _device_names(shard: int | None, devices: list[str]) -> list[str]:
    """Adds the shard to the names of slots, since every shard has a slot of each number."""
    return [f"{name} of shard {shard}" if shard and _is_slot(name) else name for name in devices]


def _is_slot(name: str) -> bool:
    return name.rpartition(":")[2].startswith("slot-")


def _spans(launch: LaunchResult) -> Iterator[tuple[_Span, list[str]]]:
    """Yields each span of time in which the launch ran, with the devices that it held."""
    for attempt in launch.attempts or ():
        yield (attempt.started, attempt.started + attempt.seconds), _devices(launch, attempt)
    if not launch.attempts and launch.started:
        yield (launch.started, launch.started + launch.seconds), _device_names(launch.shard, launch.gpus)


def _windows(launches: list[LaunchResult]) -> dict[str, _Span]:
    """Returns the span of time in which each device could have been used."""
    windows: dict[str, _Span] = {}
    for launch in launches:
        spans = [span for span, _ in _spans(launch)]
        start, end = min(start for start, _ in spans), max(end for _, end in spans)
        for name in _device_names(launch.shard, [*launch.gpus, *(launch.gpu_pool or ())]):
            first, last = windows.get(name, (start, end))
            windows[name] = min(first, start), max(last, end)
    return windows


def _utilisation(launches: list[LaunchResult], windows: dict[str, _Span]) -> Utilisation | None:
    held: dict[str, float] = defaultdict(float)
    for (start, end), devices in (each for launch in launches for each in _spans(launch)):
        for name in devices:
            held[name] += end - start
    available = sum(end - start for start, end in windows.values())
    if available <= 0:
        return None
    busy = sum(min(held[name], end - start) for name, (start, end) in windows.items())
    return Utilisation(busy / available, busy, available, len(windows), all(map(_is_slot, windows)))

"""Divides launches among runners. Nothing of the host or its cache has a say, so that all runners agree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median

from gpumatrix.matrix import Launch, Session
from gpumatrix.plan.dealing import LEAST_SECONDS, deal

MOST_SHARDS = 256


@dataclass(frozen=True)
class Timing:
    """How long one launch took."""

    seconds: float  # the sum over its parts
    gpus: int = 0  # how many each part held
    tests: dict[str, float] = field(default_factory=dict)  # the seconds of each test, where the launch was split


Timings = Mapping[str, Timing]  # by SESSION/LAUNCH


@dataclass(frozen=True)
class Division:
    """How a run's launches are divided into shards."""

    number: int  # this runner's shard, from 1
    count: int
    shards: dict[str, dict[str, int]]  # the shard of each launch, by session
    work: str = ""  # a digest of what the launches run

    def own(self, sessions: Sequence[Session]) -> list[Session]:
        """Returns the sessions that have launches in this shard, with only these."""
        narrowed = []
        for session in sessions:
            shards = self.shards[session.name]
            if launches := tuple(launch for launch in session.launches if shards[launch.name] == self.number):
                narrowed.append(replace(session, launches=launches))
        return narrowed


def divide(sessions: Sequence[Session], timings: Timings, count: int) -> dict[str, dict[str, int]]:
    """Returns the shard of each launch, by session. The order of the sessions makes no difference."""
    launches = {(session.name, launch.name): launch for session in sessions for launch in session.launches}
    timed = {names: timings.get("/".join(names)) for names in sorted(launches)}
    known = [timing.seconds for timing in timed.values() if timing]
    usual = median(known) if known else None
    weights = {names: _weight(launches[names], timing, usual) for names, timing in timed.items()}
    shards: dict[str, dict[str, int]] = {session: {} for session, _ in timed}
    for number, pile in enumerate(deal(weights, [0] * count), 1):
        for session, launch in pile:
            shards[session][launch] = number
    return shards


def _weight(launch: Launch, timing: Timing | None, usual_seconds: float | None) -> float:
    if launch.waiver("skip"):
        return 0
    timing = timing or Timing(launch.timeout if usual_seconds is None else usual_seconds, launch.gpus)
    return max(timing.seconds, LEAST_SECONDS) * max(timing.gpus, 1)

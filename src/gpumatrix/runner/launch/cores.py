"""Works out how many of a node's cores are kept for a launch, from the processor time that it was seen to use."""

from typing import NamedTuple

from gpumatrix.results import LaunchResult

ALWAYS_BUSY = 0.85  # of its processes' time. Such a launch leaves nothing to others, and its ranks spin beside them.
OVERLAP = 1.5  # any other has idle moments, so that launches may ask for this many times the cores that there are
OVERLOAD = 3  # but each gets a third of what it could use
GROWTH = 1.5  # of its processor time, past which it is measured again


class CoreUse(NamedTuple):
    """What a launch has used while it had all the cores that it could use. Beside others it would seem to need less."""

    busy: float = 0  # cores, on average; 0 where that is not known
    seconds: float = 0  # of processor time

    @classmethod
    def of(cls, result: LaunchResult) -> "CoreUse":
        """Only fresh attempts count, since any launch may have to start afresh."""
        measured = [each for each in result.attempts or () if each.processor_seconds and each.seconds and not each.warm]
        used = sum(each.processor_seconds or 0 for each in measured)
        return cls(used / sum(each.seconds for each in measured), used / (result.repeats or 1)) if measured else cls()

    def to_reserve(self, usable: int, can_be_slowed_down: bool) -> float:
        """`usable` is a core for each process, as far as the node has them. Threads may keep more of them busy."""
        if can_be_slowed_down and 0 < self.busy < ALWAYS_BUSY * usable:
            return max(usable / OVERLOAD, self.busy / OVERLAP)
        return max(usable, self.busy)

    def after(self, seen: "CoreUse", had_all_cores: bool) -> "CoreUse":
        if had_all_cores and seen.busy:
            return seen
        return CoreUse() if seen.seconds > GROWTH * self.seconds else self

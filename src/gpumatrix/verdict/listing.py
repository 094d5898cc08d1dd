"""Tells whether a launch's list of its tests can be relied on to choose among them."""

from gpumatrix.verdict.history import History


def sound_list(history: History) -> list[str]:
    """Of an attempt that only lists. Empty where a rank had trouble, or the ranks differ."""
    lists = [list(rank.listed) for rank in history.ranks if rank.listed is not None]
    ended_well = all(rank.status == 0 for rank in history.ranks) and not history.stopped and not history.problems
    if not (history.whole and ended_well and lists):
        return []
    return lists[0] if all(set(each) == set(lists[0]) for each in lists) else []

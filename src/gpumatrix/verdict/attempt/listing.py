"""Tells whether a launch's list of its tests can be relied on to choose among them."""

from gpumatrix.verdict.attempt.state import AttemptState


def sound_list(history: AttemptState) -> list[str]:
    """Of an attempt that only lists. Empty where a rank had trouble, or the ranks differ."""
    lists = [list(rank.listed) for rank in history.ranks if rank.listed is not None]
    have_exited_well = all(rank.status in history.framework.listing_statuses for rank in history.ranks)
    ended_well = have_exited_well and not history.stopped and not history.problems
    if not (history.whole and ended_well and lists):
        return []
    return lists[0] if all(set(each) == set(lists[0]) for each in lists) else []

"""Proves, from what torch's ranks say of their waits, that they wait for ever. Whatever is in doubt counts as alive."""

from collections.abc import Iterator

from gpumatrix.supervisor import events
from gpumatrix.supervisor.protocol import SHORT_WAIT_SECONDS
from gpumatrix.verdict.attempt.collectives import Difference
from gpumatrix.verdict.attempt.state import AttemptState

AFTER_MISMATCH_SECONDS = 3
AFTER_FAILURE_SECONDS = 5
BLOCKED_SECONDS = 8


def are_stuck(state: AttemptState, scale: float) -> bool:
    waits = list(_waits(state))
    if nccl_mismatch(state) or (state.inner.stuck and all(_is_in_vain(state, *each) for each in waits)):
        return True
    for waiting, wait in waits:
        if wait["seconds"] >= AFTER_MISMATCH_SECONDS * scale and any(_hopeless_calls(state, waiting, wait)):
            return True
        if wait["is_watched"] or not _is_in_vain(state, waiting, wait):
            continue
        if wait["seconds"] >= AFTER_FAILURE_SECONDS * scale and _waits_for_a_failed_rank(state, waiting):
            return True
        if _do_all_peers_wait(state, waiting, BLOCKED_SECONDS * scale):
            return True
    return False


def nccl_mismatch(state: AttemptState) -> events.NcclMismatch | None:
    """Returns a difference in NCCL's counts that time cannot mend: a rank that is behind has also left the test."""
    if any(wait["timeout"] <= SHORT_WAIT_SECONDS for _, wait in _waits(state)):
        return None
    # The first report may come before torch has told the lines.
    for mismatch in state.collectives.nccl_mismatches[1 if state.collectives.groups else 0 :]:
        ahead, behind = mismatch["ranks"]
        if mismatch["calls"][1]:
            return mismatch
        if state.launch.has_launcher and ahead is not None and behind is not None and not state.inner.groups:
            waiting, gone = state.ranks[ahead], state.ranks[behind]
            if not waiting.done and (gone.done or waiting.test in gone.endings):
                return mismatch
    return None


def _waits(state: AttemptState) -> Iterator[tuple[events.Waiting, events.Wait]]:
    for waiting in state.collectives.waits.values():
        process = state.inner.by_id.get(waiting["id"])
        has_ended = process["has_ended"] if process else state.ranks[waiting["rank"]].ended
        if waiting["wait"] and not has_ended:
            yield waiting, waiting["wait"]


def _hopeless_calls(state: AttemptState, waiting: events.Waiting, wait: events.Wait) -> Iterator[Difference]:
    """Yields its pending calls that cannot end well, since the members have parted or one has left."""
    for pending in state.collectives.pending_of(waiting):
        group = pending.group
        differences = filter(None, (group.mismatch, group.uneven, group.unanswered()))
        is_deliberate = any(state.inner.by_id[each.id]["is_killed"] for each in group.members.values() if each.is_inner)
        if group.timeout > SHORT_WAIT_SECONDS and not is_deliberate:
            yield from (each for each in differences if (each.backend, each.number) == pending[1:3])


def _is_in_vain(state: AttemptState, waiting: events.Waiting, wait: events.Wait) -> bool:
    """Says whether it waits for what some peer has yet to do. A call that all have made is only slow."""
    if not (pending := list(state.collectives.pending_of(waiting))):
        # To make a group, or its first call, may rightly take long.
        is_hopeless = wait["is_for_a_message"] or any(map(state.inner.is_missed, _failed_now(state, waiting)))
        return wait["is_blocked"] and is_hopeless and wait["timeout"] > SHORT_WAIT_SECONDS
    first = {(each.group, each.backend): each for each in reversed(pending)}.values()
    return all(
        each.group.timeout > SHORT_WAIT_SECONDS
        and any(member.lacks(each.backend, each.number) for member in each.group.members.values())
        for each in first
    )


def _failed_now(state: AttemptState, waiting: events.Waiting) -> set[str]:
    """Only a failure in the running test counts, since an earlier test may have left its ranks so on purpose."""
    running = state.ranks[waiting["rank"]].running or [None]
    process = state.inner.by_id.get(waiting["id"])
    peers = {each["id"] for each in state.inner.peers(process)} if process else set()
    peers.update(
        each.id for own in state.collectives.memberships[waiting["id"]].values() for each in own.group.members.values()
    )
    return {each["id"] for test in running for each in state.inner.failures.get(test, ())} & peers


def _waits_for_a_failed_rank(state: AttemptState, waiting: events.Waiting) -> bool:
    failed = _failed_now(state, waiting)
    return any(
        member.id in failed and state.inner.is_missed(member.id) and member.lacks(pending.backend, pending.number)
        for pending in state.collectives.pending_of(waiting)
        for member in pending.group.members.values()
    )


def _do_all_peers_wait(state: AttemptState, waiting: events.Waiting, seconds: float) -> bool:
    """Its peers are those of its world. Before it has one, they are those that were started with it."""
    process, world = state.inner.by_id.get(waiting["id"]), state.collectives.world_of(waiting["id"])
    running = state.ranks[waiting["rank"]].running
    if process and running and process["test"] not in running and not process["is_shared"]:
        return False  # an earlier test has left it behind
    if world and len(world.members) == world.size:
        peers = [member.id for member in world.members.values() if not member.has_left]
    elif process and _failed_now(state, waiting):
        peers = [each["id"] for each in state.inner.peers(process)]
    else:
        return False
    blocked = {
        other["id"]
        for other, wait in _waits(state)
        if wait["seconds"] >= seconds and wait["is_blocked"] and wait["is_alone"] and _is_in_vain(state, other, wait)
    }
    is_whole_group = world is not None or any(map(state.inner.is_missed, peers))
    return (
        is_whole_group
        and waiting["id"] in blocked
        and all(each in blocked or state.inner.is_missed(each) for each in peers)
    )

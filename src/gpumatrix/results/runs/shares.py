"""Decides what counts for a launch whose tests were spread over shards.

Each shard's share has a history of its own, to which later runs of the launch add. What counts of each is joined into
one result, which then stands among the launch's other results like any run of it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from gpumatrix.results.record import Record, Share
from gpumatrix.results.runs.counting import RecordedLaunch, still_counting
from gpumatrix.results.runs.joining import ShareResult, join


def counting_with_shares(of_launch: Sequence[RecordedLaunch], current: Record) -> list[RecordedLaunch]:
    """Returns the results of a launch that still count, with the one to show last. The newest result comes last."""
    places = {place: division for place, result in enumerate(of_launch) if (division := _division_of(result))}
    if not places:
        return still_counting(of_launch, current)
    # A run of the whole launch after the last share starts afresh.
    wholes = (place for place in range(max(places) + 1, len(of_launch)) if of_launch[place].is_whole)
    start, end = min(places), next(wholes, len(of_launch))
    firsts = {division: place for place, division in reversed(places.items())}  # the one that ran last comes first
    joined = [_joined(of_launch[first:end], current) for first in reversed(firsts.values())]
    before, later = of_launch[:start], [result for result in of_launch[start:end] if not _division_of(result)]
    mended = {id(red.launch) for red in before if red.is_red and any(each.replaces(red, current) for each in later)}
    counting = still_counting([*before, *joined, *of_launch[end:]], current)
    return [result for result in counting if id(result.launch) not in mended] or joined[-1:]


def with_failed_shares_joined(records: Sequence[Record]) -> list[Record]:
    """Gives each failed launch that was spread over shards to one record, in place of its failed shares."""
    shares = defaultdict(list)
    for record in sorted(records, key=lambda each: each.started):
        for result in (RecordedLaunch(record, launch) for launch in record.launches):
            if division := _division_of(result):
                shares[record.session, result.launch.name, division].append(result)
    launches = {id(record): {launch.name: launch for launch in record.launches} for record in records}
    for (_, name, _), results in shares.items():
        if (joined := _joined(results, results[-1].record)).launch.status == "failed":
            for result in results:
                if result.launch.status == "failed":
                    del launches[id(result.record)][name]
            launches[id(joined.record)][name] = joined.launch
    return [replace(record, launches=list(launches[id(record)].values())) for record in records]


def _division_of(result: RecordedLaunch) -> str | None:
    """Returns the division into shards that a result is a share of."""
    return result.record.shard.division if result.launch.share and result.record.shard else None


def _joined(results: Sequence[RecordedLaunch], current: Record) -> RecordedLaunch:
    """Joins the shares of the first result's division."""
    first = results[0]
    own = {each.launch.shard: each for each in results if _division_of(each) == _division_of(first)}
    shards = sorted({shard for each in own.values() if each.launch.share for shard in each.launch.share.shards})
    counting = {shard: still_counting(_history(results, shard, own.get(shard), current), current) for shard in shards}
    shares = [_share_result(shard, own.get(shard), counting[shard], first) for shard in shards]
    used = [*(share.run for share in shares if share.run), *(each for found in counting.values() for each in found)]
    return replace(
        join(first, shares),
        joined=tuple(source for each in used for source in each.sources),
        red_shares={shard: [each for each in found if each.is_red] for shard, found in counting.items()},
        dealt={share.shard: share.share for share in shares if share.run},
    )


def _history(
    results: Sequence[RecordedLaunch], shard: int, own: RecordedLaunch | None, current: Record
) -> list[RecordedLaunch]:
    """Returns the results that bear on one share of the first result's division. `own` is the last run of it."""
    division, history = _division_of(results[0]), list[RecordedLaunch]()
    for result in results:
        if _division_of(result) == division:
            bears_on_it = result.launch.shard == shard
        elif _division_of(result):  # of other tests, so its pass says nothing, but its failure may be in one of these
            bears_on_it = result.is_red
        elif result.is_red and own and own.launch.share and _has_only_others(result, own.launch.share):
            bears_on_it = any(result.replaces(red, current) for red in history if red.is_red and not red.launch.share)
        else:
            bears_on_it = True
        if bears_on_it:
            history.append(result)
    return history


def _has_only_others(result: RecordedLaunch, share: Share) -> bool:
    """Says whether a later run has had only tests of other shares."""
    ran = {case.name for case in result.launch.cases}.intersection(share.listed)
    return bool(ran) and share.tests is not None and ran.isdisjoint(share.tests) and not result.is_whole


def _share_result(
    shard: int, own: RecordedLaunch | None, counting: list[RecordedLaunch], first: RecordedLaunch
) -> ShareResult:
    if not counting:
        return ShareResult(shard, None, None)
    last, filters = counting[-1], (None, first.record.settings.filter)
    for result in (last, *reversed(last.earlier)):
        if result.ran and result.launch.has_all_tests and result.record.settings.filter in filters:
            return ShareResult(shard, result, last)
    return ShareResult(shard, own, last)

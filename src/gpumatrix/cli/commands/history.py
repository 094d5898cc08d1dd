"""`history`: the flakiest and the slowest tests of the runs that used this cache."""

import json
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict

from gpumatrix.cli.commands.choosing import choose
from gpumatrix.cli.commands.listing import aligned
from gpumatrix.errors import plural
from gpumatrix.reports import github
from gpumatrix.reports.terminal.errors import print_note
from gpumatrix.reports.wording import printable
from gpumatrix.results.history import RunHistory
from gpumatrix.results.history.statistics import CaseStatistics, HistoryStatistics, statistics_of
from gpumatrix.results.history.store import RECENT


def main(arguments: Namespace) -> int:
    project, sessions = choose(arguments)
    history = RunHistory.of(project, print_note)
    launches = {(session.name, launch.name) for session in sessions for launch in session.launches}
    ranking = statistics_of(history, launches, arguments.limit)
    if arguments.json:
        print(json.dumps(asdict(ranking)).replace("#", r"\u0023"))  # "##[" would start a workflow command
    else:
        print(github.inert(printable("\n".join(_lines(ranking)))))
    return 0


def _lines(ranking: HistoryStatistics) -> Iterator[str]:
    if not ranking.tests:
        yield "no results of these sessions are recorded yet; `gpumatrix run` records them"
        return
    yield f"{plural(ranking.tests, 'test')}; runs are counted up to the last {RECENT} of each"
    if ranking.flakiest:
        yield "\nflakiest"
        rows = [[str(each.runs), str(each.failed), str(each.flaky), *_names(each)] for each in ranking.flakiest]
        yield from _table(["runs", "failed", "passed a retry"], rows)
    else:
        yield "\nno test is known to be flaky"
    if ranking.slowest:
        yield "\nslowest"
        rows = [[f"{each.seconds:.2f} s", f"{each.longest or 0:.2f} s", *_names(each)] for each in ranking.slowest]
        yield from _table(["usual", "longest"], rows)


def _names(test: CaseStatistics) -> list[str]:
    return [test.device, f"{test.session}/{test.launch}", " ".join(test.test.splitlines())]


def _table(figures: list[str], rows: list[list[str]]) -> Iterator[str]:
    return (f"  {line}" for line in aligned([[*figures, "device", "launch", "test"], *rows]))

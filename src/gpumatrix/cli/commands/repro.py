"""`repro`: repeats the failures of a record, and says whether they came back."""

import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from gpumatrix.cli.commands.choosing import follow_pyxis, slurm_arguments
from gpumatrix.errors import GpumatrixError, UsageError, from_os_error
from gpumatrix.reports import github
from gpumatrix.reports.terminal import Terminal
from gpumatrix.reports.terminal.errors import print_error
from gpumatrix.repro import recorded_run
from gpumatrix.repro.checkout import RestoredSource
from gpumatrix.repro.comparison import CANNOT_TEST, UNTESTED, Comparison, compare, conclude, in_doubt
from gpumatrix.repro.consent import Consent, needing_consent
from gpumatrix.repro.reading import FoundRecord, read_records
from gpumatrix.repro.repeater import Repeater
from gpumatrix.repro.targets import Target, choose_targets, first_failure
from gpumatrix.results.runs.shares import with_failed_shares_joined


def main(arguments: Namespace) -> int:
    try:
        return _repro(arguments)
    except GpumatrixError as error:
        if not arguments.here:
            raise
        print_error(str(error))
        return CANNOT_TEST  # `git bisect run` would take the error's own code for a bad commit


def _repro(arguments: Namespace) -> int:
    slurm_arguments(arguments)
    follow_pyxis(arguments)
    found = read_records(arguments.record)
    records = with_failed_shares_joined([each.record for each in found])
    targets = choose_targets(records, arguments.session, arguments.only)
    if (arguments.shell or arguments.debug) and len(targets) > 1:
        names = ", ".join(each.record.session for each in targets[:10])
        raise UsageError(f"{len(targets)} sessions failed ({names}); choose one with --session")
    terminal = Terminal()
    consent = Consent(arguments.yes, terminal)
    with github.guard(), ExitStack() as cleanup:
        for target in targets:  # every question comes before the first wait
            consent.require(list(needing_consent(target.record, arguments)))
        sources = [
            recorded_run.find_source(each.record.source, arguments, consent, terminal, cleanup) for each in targets
        ]
        if arguments.shell:
            return _set_up(targets[0], sources[0].folder, arguments, terminal).shell()
        if arguments.debug:
            target, debugged = first_failure(targets[0])
            return _set_up(target, sources[0].folder, arguments, terminal).debug(debugged)
        out = _beside_records(arguments.out.expanduser().resolve(), found, targets)
        comparisons: list[Comparison] = []
        for target, source in zip(targets, sources, strict=True):
            for comparison in _repeat(target, source, out, arguments, terminal):
                if comparison.exit_code > 128:  # a signal has ended it
                    return comparison.exit_code
                comparisons.append(comparison)
        lines, exit_code = conclude(comparisons, arguments.here)
        terminal.say_all(lines)
    return exit_code


def _set_up(target: Target, folder: Path, arguments: Namespace, terminal: Terminal) -> Repeater:
    record = target.record
    project = recorded_run.project_in(folder, target, arguments)
    session = recorded_run.session_in(project, target, arguments.sm)
    options = recorded_run.options_for(project, target, arguments)
    options = replace(options, one_host=not options.cluster and any(each.nodes > 1 for each in session.launches))
    if project.manifest.project.notice:
        terminal.say_once(project.manifest.project.notice)
    what = "the build" if options.build_only else ", ".join(launch.name for launch in session.launches)
    cases = f" and filter {options.filter!r}" if options.filter else ""
    seeds = " and ".join(dict.fromkeys(str(options.seeds(launch.narrowing.seeds)[0]) for launch in session.launches))
    terminal.say(f"\nrepeating {what} of {record.session}, with seed {seeds}{cases}", "bold")
    terminal.say_all((f"note: {each}", "yellow") for each in recorded_run.departures(project, session, target, options))
    repeater = Repeater(record, project, session, options)
    repeater.check_host(terminal)
    return repeater


def _repeat(
    target: Target, source: RestoredSource, out: Path, arguments: Namespace, terminal: Terminal
) -> Iterator[Comparison]:
    """Repeats one session. An error ends this session, and no other."""
    try:
        doubt = _doubt(target, source, arguments)
        for record in _set_up(target, source.folder, arguments, terminal).repeat(arguments.repeat, out):
            if record.exit_code > 128:
                yield Comparison(record.session, UNTESTED, "it was interrupted", record.exit_code)
                return
            for comparison in compare(target, record, arguments.here):
                yield in_doubt(comparison, doubt) if doubt else comparison
    except (GpumatrixError, OSError) as caught:
        error = from_os_error(caught) if isinstance(caught, OSError) else caught
        print_error(str(error))
        yield Comparison(target.record.session, UNTESTED, str(error).partition(";")[0], error.exit_code)


def _doubt(target: Target, source: RestoredSource, arguments: Namespace) -> str | None:
    """Says what a repetition lacks of the recorded run."""
    if source.missing:
        files = recorded_run.some_of(source.missing)
        return f"without the recorded {files}; put that in your working tree, or use --here"
    if unset := recorded_run.unset_variables(target.record, arguments):
        return f"without the recorded {recorded_run.some_of(unset)}; set that, or give it with --env"
    return None


def _beside_records(out: Path, found: Sequence[FoundRecord], targets: Sequence[Target]) -> Path:
    """Returns a folder for the results that holds none of the records, since a run replaces earlier results."""
    suites = "|".join(re.escape(each.record.session.partition("-")[0]) for each in targets)
    ours = re.compile(rf"(attempt-\d+/)?({suites})([-.][^/]*)?/")  # --sm changes the rest of a session's name
    while any(each.file.is_relative_to(out) and ours.match(str(each.file.relative_to(out))) for each in found):
        out /= "repro"
    return out

"""Every report is made from a session's record, and from nothing else."""

from pathlib import Path

from gpumatrix.results import Record, dump_record
from gpumatrix.store.paths import write_whole


def warm_up() -> None:
    """Loads what `write_reports` needs, so that the end of a run does not wait for it."""
    from gpumatrix.reports import html

    html.template()


def write_reports(record: Record, folder: Path) -> None:
    from gpumatrix.reports import html, junit

    write_whole(folder / "run.json", dump_record(record))
    write_whole(folder / "junit.xml", junit.render([record]))
    write_whole(folder / "report.html", html.render([record], out=folder))

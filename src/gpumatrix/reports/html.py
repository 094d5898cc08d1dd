"""report.html: one file that needs nothing else, for one session or many."""

import base64
import hashlib
import os
import shlex
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from pathlib import Path, PurePosixPath
from urllib.parse import quote

import jinja2
from jinja2.bccache import Bucket

from gpumatrix import __version__
from gpumatrix.reports import github, layout, retries, timeline, verdicts, wording
from gpumatrix.results import Record
from gpumatrix.store import paths

TEMPLATES = Path(__file__).with_name("templates")


def render(records: list[Record], folders: Mapping[str, str] | None = None, out: Path | None = None) -> str:
    """`folders` lead from the page to each session's results. By default, the page of one session lies among them.

    `out` is the page's own folder, from which its commands get their paths.
    """
    if folders is None:
        folders = {records[0].session: "."} if len(records) == 1 else {}
    places = [each for record in records for each in (record, *record.launches)]
    anchors = {id(each): f"n{number}" for number, each in enumerate(places)}
    return template().render(
        records=records,
        folders=folders,
        typed={name: os.path.relpath(out / folder) for name, folder in folders.items()} if out else {},
        run_url=github.run_url(),
        anchor=lambda each: anchors[id(each)],
        style=_asset("report.css"),
        script=_asset("report.js"),
    )


def _link(folder: str | None, name: str) -> str | None:
    """A record may come from anywhere, so its names lead only into its own folder."""
    path = PurePosixPath(name)
    if folder is None or path.is_absolute() or ".." in path.parts:
        return None
    return quote(str(folder / path), errors="replace")


@cache
def _asset(name: str) -> dict[str, str]:
    """Its text, and the hash by which the page's security policy allows it."""
    text = (TEMPLATES / name).read_text(encoding="utf-8")
    return {"text": text, "hash": base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}


class _CompiledTemplates(jinja2.FileSystemBytecodeCache):
    """Compiling takes many times as long as rendering. A cache that is damaged or cannot be written only costs that."""

    def load_bytecode(self, bucket: Bucket) -> None:
        with suppress(Exception):  # unpickling a damaged file may raise anything
            super().load_bytecode(bucket)

    def dump_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError):
            Path(self.directory).mkdir(parents=True, exist_ok=True)
            super().dump_bytecode(bucket)


@cache
def template() -> jinja2.Template:
    compiled = _CompiledTemplates(str(paths.cache() / "state"), f"template-{__version__}-{jinja2.__version__}-%s")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        bytecode_cache=compiled,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: wording.printable(value) if type(value) is str else value,
    )
    environment.globals |= {"layout": layout, "verdicts": verdicts, "wording": wording, "link": _link}
    environment.globals |= {"retries": retries, "timeline_of": timeline.timeline}
    environment.filters |= {
        "duration": wording.duration,
        "quoted": shlex.quote,
        "date": lambda time: datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%d %H:%M UTC"),
    }
    return environment.get_template("report.html.jinja")

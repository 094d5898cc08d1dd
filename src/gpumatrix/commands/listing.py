"""`list` and `plan`. Neither needs Docker, a GPU or MPI."""

import json
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gpumatrix.commands.choosing import choose
from gpumatrix.manifest import steps_in_order
from gpumatrix.matrix import Launch, Session
from gpumatrix.placeholders import fill_some
from gpumatrix.tables import Manifest


def main(arguments: Namespace) -> int:
    project, sessions = choose(arguments)
    if arguments.command == "list":
        rows = [_identity(session) for session in sessions]
        print(json.dumps({"sessions": rows}) if arguments.json else "\n".join(_table(rows)))
        return 0
    plans = [_plan(project.manifest, _with_options(session, arguments)) for session in sessions]
    print(
        json.dumps({"sessions": plans}) if arguments.json else "\n\n".join("\n".join(_describe(each)) for each in plans)
    )
    return 0


def _identity(session: Session) -> dict[str, Any]:
    axes = {"sm": session.sm, "transport": session.transport, "family": session.family}
    return {"name": session.name, "suite": session.suite, **axes, "gpus": session.gpus, "tags": session.tags}


def _table(rows: list[dict[str, Any]]) -> Iterator[str]:
    columns = [
        key for key in ("name", "sm", "transport", "family", "gpus") if any(row[key] is not None for row in rows)
    ]
    cells = [columns, *([str("-" if row[key] is None else row[key]) for key in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        yield "  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip()


def _with_options(session: Session, arguments: Namespace) -> Session:
    def adjusted(launch: Launch) -> Launch:
        return replace(launch, env=launch.env | dict(arguments.env), timeout=launch.timeout * arguments.timeout_scale)

    return replace(session, launches=tuple(map(adjusted, session.launches)))


def _plan(manifest: Manifest, session: Session) -> dict[str, Any]:
    needs = [name for launch in session.launches if not launch.waiver("skip") for name in launch.needs]
    image = manifest.image
    return {
        **_identity(session),
        "image": image.name or image.dockerfile or f"built-in ({session.table.stage})",
        "build": [fill_some(command, session.axes) for command in manifest.build.run if session.table.build],
        "prepare": [
            {"name": name, "run": [fill_some(command, session.axes) for command in manifest.prepare[name].run]}
            for name in steps_in_order(manifest, needs)
        ],
        "launches": [launch.as_json() for launch in session.launches],
    }


def _describe(plan: dict[str, Any]) -> Iterator[str]:
    yield plan["name"]
    yield f"  image: {plan['image']}"
    yield from (f"  build: {command}" for command in plan["build"])
    yield from (f"  prepare {step['name']}: {command}" for step in plan["prepare"] for command in step["run"])
    for launch in plan["launches"]:
        start = f"{launch['ranks']} ranks" if launch["start"] == "mpirun" else "started directly"
        yield f"  launch {launch['name']}: {start}, {launch['gpus']} GPUs, timeout {launch['timeout']:g} s"
        for key in ("skip", "gtest", "pytest", "command", "filter", "args", "env", "must-pass", "evidence"):
            if value := launch.get(key):
                items = [f"{name}={each}" for name, each in value.items()] if isinstance(value, dict) else value
                yield f"    {key}: {value if isinstance(value, str) else ' '.join(items)}"

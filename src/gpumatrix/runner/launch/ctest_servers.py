"""Collects what sanitizers have found in the servers that a CTest test has left running."""

import json
from collections.abc import Iterator
from pathlib import Path

from gpumatrix.ctest.parts import CtestPart
from gpumatrix.results import Failure
from gpumatrix.supervisor.ranks import servers
from gpumatrix.verdict.blame.tool_findings import failure_of_server


def take_findings(launch_folder: Path, part: CtestPart) -> Iterator[Failure]:
    """Reads and removes the supervisors' files. Call it once the servers have ended."""
    for file in sorted((launch_folder / part.folder).rglob(servers.FINDINGS)):
        log = str(file.with_name(servers.LOG).relative_to(launch_folder))
        *lines, _ = file.read_bytes().split(b"\n")
        file.unlink()
        for found in map(json.loads, lines):
            if found["is_failure"]:
                yield failure_of_server(found, part.test.name, log)

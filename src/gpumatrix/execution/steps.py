"""Runs the steps before the launches, and says in a few lines why one failed."""

import errno
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from gpumatrix.environment.worker import ERROR
from gpumatrix.errors import BuildFailed, ExitCode, GpumatrixError, Unavailable, from_os_error
from gpumatrix.execution.context import Context
from gpumatrix.execution.jobs import plain_job
from gpumatrix.paths import python_calling
from gpumatrix.reports.terminal import Activity
from gpumatrix.runtime.agent import Agent
from gpumatrix.runtime.host import Local
from gpumatrix.supervisor.protocol import Job

# In this order: a compiler's own message says more than the build tool's.
_ERRORS = (
    r"^.*(: (fatal )?error\b|nvcc fatal|undefined reference|CMake Error)",
    r"^(\w+\.)*\w*(Error|Exception): |^ERROR\b",
)


def supervisor_error(event: dict[str, Any]) -> Unavailable:
    if event["errno"] is None:
        return Unavailable(event["text"])
    return from_os_error(OSError(event["errno"], event["text"], event["path"]))


async def run_step(agent: Agent, job: Job, what: str, activity: Activity | None = None) -> None:
    events: dict[str, dict[str, Any]] = {}

    def on_line(line: bytes) -> None:
        event = json.loads(line)
        events[event["event"]] = event
        if activity and event["event"] == "progress":
            activity.show(event["line"])

    log = Path(job["log"])
    start = log.stat().st_size if log.exists() else 0
    await agent.run(job, on_line)
    if "error" in events:
        raise supervisor_error(events["error"])
    if "end" not in events or events.get("stopping", {}).get("reason") == "cancelled":
        raise Unavailable(f"{what} was killed from outside; see `dmesg`, and run again")
    if "stopping" in events:
        raise BuildFailed(f"{what} passed its timeout of {job['timeout']:g} s; raise `timeout`\nThe whole log: {log}")
    if status := events["launcher-ended"]["status"]:
        raise _failure(what, status, log, log.read_bytes()[start:].decode(errors="replace"))


def _failure(what: str, status: int, log: Path, output: str) -> GpumatrixError:
    if re.search("no space left on device|disk quota exceeded", output, re.IGNORECASE):
        return from_os_error(OSError(errno.ENOSPC, ""))
    _, ours, message = output.rpartition(ERROR)
    if ours and status == ExitCode.ENVIRONMENT:
        return Unavailable(message.strip())
    found = next(filter(None, (re.search(pattern, output, re.MULTILINE) for pattern in _ERRORS)), None)
    lines = output[found.start() :].splitlines()[:6] if found and not ours else output.splitlines()[-8:]
    excerpt = "".join(f"\n  {line[:400].removeprefix(ERROR)}" for line in lines if line.strip())
    return BuildFailed(f"{what} failed with status {status}:{excerpt}\nThe whole log: {log}")


async def run_worker(context: Context, folder: Path, label: str, function: str, arguments: dict[str, Any]) -> None:
    """Runs a function of ours in a child process on the host, with the caller's variables."""
    argv = [*python_calling("gpumatrix.environment.worker:main", sys.executable), function, json.dumps(arguments)]
    job = plain_job(folder / f"{label}.log", argv, secrets=context.secrets.values)
    job["cwd"], job["env"] = os.getcwd(), {"PYTHONUNBUFFERED": "1"}
    with context.terminal.activity(label) as activity:
        async with Agent(Local(dict(os.environ))).connected() as agent:
            await run_step(agent, job, f"making the {label}", activity)
        activity.finish("ready")

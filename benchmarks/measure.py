"""Times whole commands."""

import json
import os
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from gpumatrix.environment.conda import toolchain

ROOT = Path(__file__).resolve().parents[1]
HOST = ("--runtime", "host", "--toolchain", "pinned", "--device", "cpu")


class Cost(NamedTuple):
    seconds: float
    mebibytes: float  # the peak of the largest process


class Row(NamedTuple):
    what: str
    ours: str
    baseline: str
    figure: str
    goal: str
    met: bool


def ratio_row(what: str, ours: float, baseline: float, of: str, most: float, unit: str = "s") -> Row:
    ratio = ours / baseline
    return Row(
        what, f"{ours:.2f} {unit}", f"{baseline:.2f} {unit}, {of}", f"{ratio:.2f} x", f"at most {most} x", ratio <= most
    )


def added_row(what: str, ours: float, baseline: float, of: str, most: float) -> Row:
    more = ours - baseline
    return Row(what, f"{ours:.2f} s", f"{baseline:.2f} s, {of}", f"{more:+.2f} s", f"at most +{most} s", more <= most)


def seconds_row(what: str, seconds: float, baseline: str, most: float) -> Row:
    return Row(what, f"{seconds:.2f} s", baseline, f"{seconds:.2f} s", f"at most {most} s", seconds <= most)


def run(*argv: object, cwd: Path = ROOT, env: dict[str, str] | None = None, status: int = 0) -> Cost:
    # As on a user's machine, Python keeps its bytecode.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"} | (env or {})
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, argv)), cwd=cwd, env=variables, stdout=subprocess.DEVNULL) as process:
        _, ending, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(ending) != status:
        sys.exit(f"{argv} exited with {os.waitstatus_to_exitcode(ending)}, not {status}")
    return Cost(time.perf_counter() - start, usage.ru_maxrss / 1024)


def gpumatrix(*arguments: object, cwd: Path = ROOT, env: dict[str, str] | None = None, status: int = 0) -> Cost:
    return run(sys.executable, "-m", "gpumatrix", *arguments, cwd=cwd, env=env, status=status)


def medians(*commands: Callable[[], Cost], rounds: int = 5) -> list[Cost]:
    """The commands take turns, after one round of warming up, so that a change in load hits them all."""
    costs = [[command() for command in commands] for _ in range(rounds + 1)][1:]
    return [Cost(*map(statistics.median, zip(*each, strict=True))) for each in zip(*costs, strict=True)]


def record(out: Path, session: str) -> dict[str, Any]:
    return dict(json.loads((out / session / "run.json").read_text()))


def shell_loop(launches: list[dict[str, Any]], settings: dict[str, str], flags: str = "--bind-to none") -> str:
    """A script that runs the recorded commands of these launches one after another."""
    lines = ["set -e"]
    for launch in launches:
        variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in (settings | launch["env"]).items())
        lines.append(f"(export {variables}; {launch['command'].replace('--bind-to none', flags)})")
    return "\n".join(lines)


def own_cache(folder: Path) -> dict[str, str]:
    """The variables for an empty cache that borrows the toolchain."""
    pinned_tools()
    (folder / "toolchains").mkdir(parents=True)
    (folder / "toolchains" / toolchain.prefix("cpp").name).symlink_to(toolchain.prefix("cpp"))
    return {"GPUMATRIX_CACHE": str(folder)}


def pinned_tools() -> dict[str, str]:
    # Not in this process: a child starts with our peak memory as its own, which would drown the figures of `scaling`.
    install = "from gpumatrix.environment.conda import toolchain; toolchain.install_on_host('cpp')"
    run(sys.executable, "-c", install)
    return {"PATH": f"{toolchain.prefix('cpp')}/bin:{os.environ['PATH']}"}

"""The goals for several nodes."""

import json
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import HOST, ROOT, Cost, Row, gpumatrix, medians, pinned_tools, ratio_row, record, run
from gpumatrix.store.paths import cache
from gpumatrix.supervisor.launchers import openmpi_settings


class TenLaunches(NamedTuple):
    title: str
    project: Path
    session: str
    options: tuple[str, ...]


TENS = (
    TenLaunches("trivial tests", ROOT / "benchmarks/cases", "spread", ("--env=CASES=10",)),
    TenLaunches("`reshard-4`", ROOT, "multinode-90-ucx", ("--only=reshard-4", "--repeat=10")),
)
MOST_MEBIBYTES = 500_000_000 / 2**20
# Only this process's own cost counts, not that of the agents, which share the machine with it.
_CONTROLLER = """
import gc, json, resource, sys
from gpumatrix.cli import execute
gc.set_threshold(100_000)
code = execute(sys.argv[2:])
usage = resource.getrusage(resource.RUSAGE_SELF)
with open(sys.argv[1], "w") as file:
    json.dump([usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024], file)
sys.exit(code)
"""


def nodes(scratch: Path) -> Iterator[Row]:
    if os.geteuid() or not shutil.which("slurmctld"):
        print("nodes: left out, as a throw-away Slurm needs root and slurmctld", file=sys.stderr)
        return
    for ten in TENS:  # the nodes have no network
        gpumatrix("-C", ten.project, "run", ten.session, *HOST, "--build-only", "--out", scratch / "out")
    kept = [path for path in {scratch, ROOT, cache(), Path(sys.prefix)} if path.is_relative_to("/tmp")]
    inside = ["salloc", "--quiet", "--nodes=2", "--ntasks-per-node=2", sys.executable, "-m", __name__, scratch]
    with tempfile.TemporaryDirectory(dir="/var/tmp") as state:
        os.chmod(state, 0o755)
        run(ROOT / "tests/runner/fixtures/slurm-cluster", state, 0, *kept, "--", *inside)
    for ten, (ours, loop) in zip(TENS, json.loads((scratch / "seconds.json").read_text()), strict=True):
        what = f"ten 4-rank launches over 2 nodes, {ten.title}"
        yield ratio_row(what, ours, loop, "a loop of mpirun with our MPI settings", 1.15)


def _compare_in_an_allocation(ten: TenLaunches, out: Path) -> list[float]:
    """The loop's mpirun takes its nodes from Slurm, as it does for anyone."""
    options = (*ten.options, *HOST, "--cluster", "slurm", "--out", out)
    ours = partial(gpumatrix, "-C", ten.project, "run", ten.session, *options)
    ours()
    done = record(out, ten.session)
    settings = openmpi_settings.defaults(done["machine"]["mpi"], "/dev/shm") | {"OMPI_MCA_btl_tcp_if_include": "eth0"}
    lines = ["set -e"]
    for launch in islice(cycle(each for each in done["launches"] if each["status"] == "passed"), 10):
        variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in (settings | launch["env"]).items())
        lines.append(f"(export {variables}; {launch['command']})")
    loop = partial(_until_it_ends, "\n".join(lines), pinned_tools())
    return [each.seconds for each in medians(ours, loop, rounds=9)]


def _until_it_ends(script: str, env: dict[str, str]) -> Cost:
    """Under Slurm, about one mpirun in a hundred hangs after its ranks have passed. Such a round does not count."""
    attempt = partial(run, "timeout", 60, "bash", "-c", script, env=env)
    for _ in range(4):
        with suppress(SystemExit):
            return attempt()
    return attempt()


def agents(scratch: Path) -> Iterator[Row]:
    (scratch / "bin").mkdir()
    for name in ("sinfo", "scontrol", "srun"):
        simulator = shlex.join([sys.executable, "-S", str(ROOT / "benchmarks/simulated_cluster.py"), name])
        (scratch / "bin" / name).write_text(f'#!/bin/sh\nexec {simulator} "$@"\n')
        (scratch / "bin" / name).chmod(0o755)
    small, large = medians(*(partial(_controller, scratch, count) for count in (6, 64)), rounds=3)
    what = "512 ranks and 1,000 tests on 64 simulated agents"
    yield ratio_row(f"{what}, processor time", large.seconds, small.seconds, "6 agents", 12)
    row = ratio_row(f"{what}, memory", large.mebibytes, small.mebibytes, "6 agents", 12, "MiB")
    yield row._replace(goal=f"{row.goal}, and under 500 MB", met=row.met and large.mebibytes < MOST_MEBIBYTES)


def _controller(scratch: Path, count: int) -> Cost:
    project = scratch / str(count)
    project.mkdir(exist_ok=True)
    launch = f'{{ name = "a", gtest = "t", ranks = {8 * count}, nodes = {count} }}'
    (project / "gpumatrix.toml").write_text(f"suites.s.launches = [{launch}]")
    env = {"PATH": f"{scratch}/bin:{os.environ['PATH']}", "SLURM_JOB_ID": "1", "SIMULATED_NODES": str(count)}
    arguments = ("-C", project, "run", "s", *HOST, "--cluster", "slurm", "--out", scratch / "out")
    run(sys.executable, "-c", _CONTROLLER, scratch / "cost.json", *arguments, env=env)
    cases = record(scratch / "out", "s")["launches"][0]["cases"]
    if len(cases) != 1000 or any(len(case["ranks"]["passed"]) != 8 * count for case in cases):
        sys.exit("the record lacks some of the simulated results")
    return Cost(*json.loads((scratch / "cost.json").read_text()))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "seconds.json").write_text(json.dumps([_compare_in_an_allocation(ten, folder / "out") for ten in TENS]))

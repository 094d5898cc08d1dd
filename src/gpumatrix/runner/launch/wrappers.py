"""A launch's `wrapper`, as the words before each rank's program."""

from collections.abc import Mapping
from dataclasses import dataclass
from posixpath import basename

from gpumatrix.environment.variables import matching
from gpumatrix.manifest.placeholders import fill
from gpumatrix.matrix import Launch
from gpumatrix.plan.options import NO_SANITIZER, Options
from gpumatrix.supervisor.launchers import LAUNCHERS
from gpumatrix.supervisor.protocol import INNER_OUT, INNER_RANK, Job
from gpumatrix.supervisor.shell import before_its_program

_TOOLS = {"valgrind", "compute-sanitizer", "gdb", "cuda-gdb", "nsys", "ncu", "strace", "ltrace", "perf", "heaptrack"}


@dataclass(frozen=True)
class Wrapping:
    launch: Launch
    values: Mapping[str, str]  # of all placeholders except {out} and {rank}
    program: str | None = None  # the path for the first word, where that is a tool that can be fetched

    def apply(self, job: Job) -> None:
        """Gives a job its wrappers. Each attempt has an `out` of its own, so none overwrites a wrapper's files."""
        launch = self.launch
        if not launch.wrapper:
            return
        job["inner_wrapper"] = self.words(INNER_OUT, INNER_RANK)
        is_for_inner_ranks = launch.ranks > 1 and any(INNER_RANK in word for word in job["inner_wrapper"])
        if launch.has_launcher:
            job["wrappers"] = [self.words(job["log"], str(rank)) for rank in range(launch.ranks)]
        else:
            job["wrappers"] = [[] if is_for_inner_ranks else self.words(job["log"], "0")]

    def words(self, out: str, rank: str) -> list[str]:
        values = {**self.values, "out": out, "ranks": str(self.launch.ranks), "rank": rank}
        first, *rest = (fill(word, values) for word in self.launch.wrapper)
        return [self.program or first, *rest]


def tool_notes(launch: Launch, options: Options, job: Job) -> list[str]:
    """Notes on tools that do not get the program that the user may think they get."""
    notes = []
    if options.sanitize not in (None, NO_SANITIZER, launch.sanitize):
        notes.append(f"not checked by {options.sanitize}, because this launch has no GPU")
    if launch.wrapper and job["shell"] is not None and before_its_program(job["shell"]) is None:
        notes.append(
            "the command is more than one program, so `wrapper` wraps its shell, and must follow child processes"
        )
    if tool := next((name for name in map(basename, launch.mpirun_args) if name in _TOOLS), None):
        notes.append(f"{tool} in `mpirun-args` starts gpumatrix's own shim, not the program; move it to `wrapper`")
    return notes + _mpi_notes(job)


def _mpi_notes(job: Job) -> list[str]:
    """A launch that has settings for each MPI knows that only one reads them."""
    if not job["launcher"]:
        return []
    launcher, env = LAUNCHERS[job["launcher"]], job["env"]
    notes = launcher.notes(job)
    for other in LAUNCHERS.values() if not matching(env, launcher.setting_variables) else ():
        theirs = matching(env, other.setting_variables)
        if ignored := [name for name, value in theirs.items() if not launcher.adopts(name, value)]:
            notes.append(f"{launcher.title} ignores {other.title}'s {', '.join(ignored)}")
    return notes

"""Gets the tests of a `ctest` launch."""

import json
from pathlib import Path

from gpumatrix.ctest.tests import Test, read_tests
from gpumatrix.frameworks import FRAMEWORKS
from gpumatrix.runner.launch.context import LaunchContext
from gpumatrix.runtime.base import probe_command
from gpumatrix.store.limits import LARGEST_RESULTS, read_limited
from gpumatrix.supervisor.output.logs import last_lines
from gpumatrix.supervisor.probes.ctest_probe import Question
from gpumatrix.supervisor.protocol import STEP, Job
from gpumatrix.workspace.steps import StepFailed, run_step

_SIGNATURES = {name: each.signature.decode() for name, each in FRAMEWORKS.items() if each.signature}


class NotListed(Exception):
    pass


async def list_tests(kit: LaunchContext, job: Job) -> list[Test]:
    """With the variables of the launch's `job`, since CTest may start a program to discover its tests."""
    answer, log = kit.folder / ".tests.json", kit.folder / "listing.log"
    _, _, folder, *_ = command = job["argv"]
    question = Question(
        command=command, folder=folder, launcher=job["mpi"]["mpirun"], signatures=_SIGNATURES, answer=str(answer)
    )
    probe = probe_command("python3", kit.context.runtime.library, module="ctest_probe")
    step = job.copy()
    step["kind"], step["argv"], step["log"] = STEP, [*probe, json.dumps(question)], str(log)
    step["cwd"], step["followed"], step["watch"] = "/", [], {}
    try:
        with kit.context.activity(kit.label, announce=False) as activity:
            activity.show("listing its tests")
            await run_step(kit.agent, step, "ctest")
    except StepFailed as error:
        said = "\n".join(last_lines(error.output, 8)) or error.step.summary
        raise NotListed(f"CTest could not list its tests; check `ctest`, `args` and [build]:\n{said}") from None
    log.unlink()
    return _read(answer)


def _read(answer: Path) -> list[Test]:
    tests = read_tests(json.loads(read_limited(answer, LARGEST_RESULTS, "divide the tests among several launches")))
    answer.unlink()
    return tests

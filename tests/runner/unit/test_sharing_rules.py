"""When a launch may share a GPU, and which of its failures may be a neighbour's doing."""

from dataclasses import dataclass, field
from unittest.mock import Mock

import pytest

from gpumatrix.machine.gpus import Gpu
from gpumatrix.machine.health import Health
from gpumatrix.matrix.sessions import AutoTimeout, Narrowing
from gpumatrix.results import Case, Failure, LaunchResult
from gpumatrix.runner.launch.gpus import blame_on_gpus
from gpumatrix.runner.launch.past_results import PastResults
from gpumatrix.runner.launch.sharing import first_shortage

SHORT = "out of memory"


def failed(test, message="wrong sum", attempt=1, rank=0):
    return Failure("assertion", message, rank, test, attempt=attempt)


@pytest.mark.parametrize(
    ("failures", "retried", "flaky", "runs_again"),
    [
        ([failed("a", SHORT), failed("b")], [], "", True),
        ([failed("a"), failed("a", SHORT, rank=1)], [], "", True),
        ([failed("a"), failed("a", SHORT)], [], "", False),
        ([failed("a"), failed("b", SHORT)], [], "", False),
        ([failed("a")], [failed("a", SHORT, 2)], "", False),
        ([failed(None), failed(None, SHORT, 2)], [], "", False),
        ([failed("a")], [failed("b", SHORT)], "b", False),
        ([failed("a", SHORT)], [failed("b")], "b", True),
        ([failed("b", SHORT)], [failed("a")], "a", True),
        ([failed("b", SHORT), failed("a")], [], "a", False),  # --fail-flaky
        ([failed("a", SHORT), failed("b")], [], "b", True),
        ([], [failed("a", SHORT)], "a", True),
        ([], [failed("a"), failed("b", SHORT)], "ab", False),
        ([], [], "", False),
    ],
)
def test_only_a_shortage_that_came_first_earns_a_second_run(failures, retried, flaky, runs_again):
    cases = [Case(name, "passed", flaky=name in flaky) for name in "ab"]
    result = LaunchResult("l", 1, "failed", failures=failures, retried=retried, cases=cases)
    assert first_shortage(result) == (SHORT if runs_again else None)


HANDLED = "warning: out of memory, so the batch is halved"
OF_CHILD = "subprocess.CalledProcessError: Command '['w.py', 'out of memory']' returned non-zero exit status 1."
CHAIN = "E   Error: out of memory\n\na.py:3: Error\n\n{} of the following:\n\nE   RuntimeError: no engine\n"
OF_TORCH = """torch.AcceleratorError: CUDA error: out of memory
Search for `cudaErrorMemoryAllocation' in the manual for more information.
CUDA kernel errors might be asynchronously reported at some other API call
For debugging consider passing CUDA_LAUNCH_BLOCKING=1
Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.

[rank0]:[W104 ProcessGroupNCCL.cpp:1524] Warning: WARNING: destroy_process_group() was not called before program exit"""


@pytest.mark.parametrize(
    ("cause", "status", "texts", "shortage"),
    [
        ("assertion", None, {"log_tail": HANDLED}, None),
        ("assertion", None, {"details": "    except torch.OutOfMemoryError:\n>       assert total == 3"}, None),
        ("hang", None, {"log_tail": HANDLED}, None),
        ("crash", -11, {"log_tail": HANDLED}, None),
        ("exit", 1, {"log_tail": f"{HANDLED}\nwrong sum"}, None),
        ("exit", 1, {"log_tail": "bind: Address already in use, trying the next port\nwrong sum"}, None),
        ("crash", -6, {"log_tail": f"{HANDLED}\nmain.c:3: Assertion `sum == 3' failed."}, None),
        ("exit", 1, {"log_tail": "step 3\nbind: Address already in use"}, "bind: Address already in use"),
        ("assertion", None, {"message": "Failed: DID NOT RAISE OutOfMemoryError"}, None),
        ("assertion", None, {"message": f"AssertionError: assert 'sum=4' in '{HANDLED}'"}, None),
        ("assertion", None, {"message": OF_CHILD, "log_tail": "wrong sum"}, None),
        ("assertion", None, {"message": OF_CHILD, "log_tail": f"step 3\n{SHORT}"}, SHORT),
        ("assertion", None, {"details": CHAIN.format("During handling of the above exception")}, None),
        ("assertion", None, {"details": CHAIN.format("The above exception was the direct cause")}, f"Error: {SHORT}"),
        ("exit", None, {"log_tail": f"{SHORT}\nAbort(1) on node 0 (rank 0 in comm 0): application called"}, SHORT),
        ("crash", -6, {"log_tail": f"{SHORT}\na: a.cu:13: int main(): Assertion `0' failed."}, SHORT),
        ("exit", 1, {"log_tail": OF_TORCH}, "torch.AcceleratorError: CUDA error: out of memory"),
        ("crash", -6, {"log_tail": "terminate called\n  what():  out of memory"}, "what(): out of memory"),
        ("exit", 1, {"log_tail": f"{SHORT}. {'x' * 200}"}, f"{SHORT}. ..."),
    ],
)
def test_a_shortage_counts_only_where_it_is_the_failures_own_reason(cause, status, texts, shortage):
    failure = Failure(cause, **{"message": "it failed", **texts}, exit_status=status)
    assert first_shortage(LaunchResult("l", 1, "failed", failures=[failure])) == shortage


def test_a_stranger_is_not_blamed_for_a_shortage_that_was_handled():
    gpu = Gpu("GPU-0", "Small", "90", 20_000)
    result = LaunchResult("l", 1, "failed", failures=[Failure("assertion", "wrong sum", log_tail=HANDLED)])
    assert not blame_on_gpus(result, [gpu], lambda _: {gpu: Health(strangers="process 7 holds 3000 MiB")})


def test_a_neighbour_is_not_blamed_as_a_stranger():
    gpu = Gpu("GPU-0", "Small", "90", 20_000)
    result = LaunchResult("l", 1, "failed", failures=[failed("a", SHORT)], beside=["s/other"])
    assert not blame_on_gpus(result, [gpu], lambda _: {gpu: Health(strangers="process 7 holds 3000 MiB")})
    assert "is lost" in blame_on_gpus(result, [gpu], lambda _: {gpu: Health("is lost")})


@dataclass
class Limits:
    auto_timeout: AutoTimeout
    name: str = "l"
    timeout: float = 3600
    test_timeout: None = None
    narrowing: Narrowing = field(default_factory=Narrowing)


@pytest.mark.parametrize(("longest", "can_be"), [(11, True), (100, False)])
def test_a_test_needs_headroom_under_an_automatic_limit_too(longest, can_be):
    context, session = Mock(), Mock()
    context.options.timings, context.past_durations = {}, {"s/l/gpu": longest}
    context.history.times.return_value.longest = {"a": longest}
    session.record.session, session.plan.device = "s", "gpu"
    assert PastResults(context, session, Limits(AutoTimeout())).can_be_slowed_down == can_be


@pytest.mark.parametrize(("reason", "runs_again"), [("needs 60 GiB of free memory", True), ("needs SM 100", False)])
def test_a_skip_may_be_a_neighbours_doing_too(reason, runs_again):
    result = LaunchResult("a", 1, "passed", cases=[Case("t", "skipped", message=reason)])
    assert bool(first_shortage(result)) == runs_again

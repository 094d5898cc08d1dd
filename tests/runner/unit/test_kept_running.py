"""A look at a process does not leave it stopped."""

import signal
import subprocess

import pytest
from harness import wait_until

from gpumatrix.supervisor import processes


@pytest.fixture
def sleeper():
    with subprocess.Popen(["sleep", "60"]) as process:
        yield process
        process.kill()


def test_a_process_that_the_block_stops_goes_on(sleeper):
    with processes.kept_running([sleeper.pid]):
        sleeper.send_signal(signal.SIGSTOP)
        wait_until(lambda: processes.is_stopped(sleeper.pid))
    assert not processes.is_stopped(sleeper.pid)


def test_one_that_was_stopped_before_stays_so(sleeper):
    sleeper.send_signal(signal.SIGSTOP)
    wait_until(lambda: processes.is_stopped(sleeper.pid))
    with processes.kept_running([sleeper.pid]):
        pass
    assert processes.is_stopped(sleeper.pid)

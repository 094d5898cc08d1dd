"""Cases without MPI that are easy to misjudge."""

import os
import subprocess
import sys
import time

import pytest


def test_real_stdout():
    assert subprocess.call(["echo", "from a child"], stdout=sys.stdout) == 0


def test_quotes_open_mpi():
    assert sys.stdout.write("MPI_ABORT was invoked on rank 0 in a child's mpirun\n")


def test_fails():
    raise AssertionError("later")


def test_known():
    raise AssertionError("as always")


def test_peer():
    raise ConnectionResetError("Connection reset by peer")


def test_slow():
    assert time.sleep(13 if os.environ["RANK"] == "0" else 0) is None


def test_skips():
    pytest.skip("no GPU")


def test_skips_by_waiver():
    pytest.skip("the waiver comes first")

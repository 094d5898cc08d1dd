"""Further ways in which ordinary pytest cases go wrong."""

import os
import signal

import pytest
from mpi4py import MPI

world = MPI.COMM_WORLD


@pytest.fixture
def bad_set_up():
    assert world.rank != 1


@pytest.fixture
def bad_teardown():
    yield
    assert world.rank != 1


def test_first():
    assert world.allreduce(1) == world.size


def test_set_up(bad_set_up):
    assert world.size == 2


def test_teardown(bad_teardown):
    assert world.size == 2


@pytest.mark.parametrize("name", ["a b", "<é>::[x]"])
def test_names(name):
    assert world.rank != 1 or name == "a b"


def test_pytest_exit():
    if world.rank == 1:
        pytest.exit("enough", returncode=0)


def test_mpi_abort():
    if world.rank == 1:
        world.Abort(2)
    world.barrier()


def test_segfault():
    if world.rank == 1:
        os.kill(os.getpid(), signal.SIGSEGV)
    world.barrier()


def test_stops_the_session(request):
    request.session.shouldstop = "enough"
    assert world.size == 2


@pytest.mark.xfail(reason="known")
def test_xfail():
    assert world.size == 0


def test_last():
    assert os.environ["RANK"] == str(world.rank)

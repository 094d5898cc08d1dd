import statistics

import pytest
from moments import mean, variance
from mpi4py import MPI

WORLD = MPI.COMM_WORLD


@pytest.mark.parametrize("values", [[2.0, 3.0, 5.0, 7.0, 11.0, 13.0, 17.0], [4.0]], ids=["uneven", "some-ranks-empty"])
def test_agrees_with_one_process(values):
    share = values[WORLD.rank :: WORLD.size]
    assert (mean(share, WORLD), variance(share, WORLD)) == pytest.approx(
        (statistics.fmean(values), statistics.pvariance(values))
    )


def test_every_rank_refuses_nothing():
    with pytest.raises(ValueError, match="no rank"):
        mean([], WORLD)


def test_takes_arrays():
    numpy = pytest.importorskip("numpy")  # the Dockerfile installs it
    values = numpy.linspace(0, 1, 50) ** 2
    assert variance(values[WORLD.rank :: WORLD.size], WORLD) == pytest.approx(values.var())

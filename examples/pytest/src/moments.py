"""Statistics of values that are spread over the ranks."""

from collections.abc import Sequence

from mpi4py import MPI


def mean(values: Sequence[float], comm: MPI.Intracomm) -> float:
    count = comm.allreduce(len(values))
    if not count:
        raise ValueError("no rank has a value")
    return comm.allreduce(sum(values)) / count


def variance(values: Sequence[float], comm: MPI.Intracomm) -> float:
    centre = mean(values, comm)
    return mean([(value - centre) ** 2 for value in values], comm)

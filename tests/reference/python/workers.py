"""MPI workers spawned from one parent process."""

import os
import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import Future, as_completed, wait
from contextlib import contextmanager
from typing import Any

import cloudpickle

OnEach = Callable[[Callable[[], Any]], list[Any]]


@contextmanager
def pool(size: int) -> Iterator[OnEach]:
    """Gives a function that runs its argument once in every worker, and returns the results by rank."""
    from mpi4py.futures import MPIPoolExecutor

    # Spawned processes get the launcher's environment, not ours. The launcher's own variables must stay theirs.
    theirs = ("OMPI_", "PMIX_", "PRTE_", "PMI_", "MPI_LOCAL")
    env = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    executor = MPIPoolExecutor(size, main=False, path=[os.path.dirname(__file__)], env=env)
    tasks: list[Future[tuple[int, bytes]]] = []

    def on_each(function: Callable[[], Any]) -> list[Any]:
        # cloudpickle sends closures and lambdas by value, so workers need not import the test that made them.
        tasks[:] = [executor.submit(_run, cloudpickle.dumps(function)) for _ in range(size)]
        results = dict(task.result() for task in as_completed(tasks))
        return [pickle.loads(results[rank]) for rank in range(size)]

    try:
        yield on_each
    finally:
        # A worker that raised can leave the others in a collective. Waiting for them would hide its error.
        executor.shutdown(wait=not wait(tasks, timeout=30).not_done)


def _run(function: bytes) -> tuple[int, bytes]:
    from mpi4py import MPI

    # No worker is free for a second task until each has taken one.
    MPI.COMM_WORLD.barrier()
    return MPI.COMM_WORLD.rank, pickle.dumps(pickle.loads(function)())

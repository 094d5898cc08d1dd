import os
import signal


def test_worker_exits():
    os._exit(0)


def test_pool_worker_crashes():
    from mpi4py.futures import MPIPoolExecutor

    with MPIPoolExecutor(max_workers=2) as pool:
        assert pool.submit(signal.raise_signal, int(os.environ["SIGNAL"])).result() is None

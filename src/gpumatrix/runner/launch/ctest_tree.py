"""What the tests of one `ctest` launch share: the build tree, a temporary folder, servers, and on a cluster a node."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from gpumatrix.ctest.parts import SharedPaths
from gpumatrix.machine.scheduler import ResourceRequest
from gpumatrix.matrix import Launch
from gpumatrix.runner.launch.context import LaunchContext
from gpumatrix.runner.launch.gpus import DeviceReserver
from gpumatrix.runtime.agent import CANCEL_SECONDS
from gpumatrix.store.locks import Lock
from gpumatrix.store.paths import remove


def shared_paths(tree: Path) -> SharedPaths:
    return SharedPaths(str(tree / "ctest-tmp"), str(tree / "ctest-lease.lock"), str(tree / "ctest-servers.lock"))


@asynccontextmanager
async def alone_in(tree: Path) -> AsyncIterator[None]:
    """Keeps other `ctest` launches out: tests are written for one CTest at a time, and write where they like.

    The servers that tests leave running are ended with the block.
    """
    paths = shared_paths(tree)
    with Lock(tree / "ctest.lock") as lock, Lock(Path(paths.lease)) as lease, Lock(Path(paths.servers)) as servers:
        for each in (lock, servers, lease):  # the last two may still be held for the servers of a killed run
            while not each.take():
                await asyncio.sleep(0.05)
        servers.release()
        Path(paths.temporary).mkdir(exist_ok=True)
        try:
            yield
        finally:
            lease.release()
            deadline = time.monotonic() + CANCEL_SECONDS
            while not servers.take() and time.monotonic() < deadline:
                await asyncio.sleep(0.02)
            remove(Path(paths.temporary))


class NodeReserver(DeviceReserver):
    """Gets a test its share of one node, unless that node has too few healthy GPUs."""

    def __init__(self, context: LaunchContext, launch: Launch, node: str) -> None:
        super().__init__(context.run_context, context.session.plan, launch)
        self._node = node

    def request(self, parts: int = 1) -> ResourceRequest:
        request = super().request(parts)
        fits = not request.candidates or sum(gpu.node == self._node for gpu in request.candidates) >= request.gpus
        return replace(request, only_on=self._node) if fits else request

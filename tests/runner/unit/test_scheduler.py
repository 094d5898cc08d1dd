"""Who runs when, and on which GPUs. Nothing is started: a reservation is held until the test ends it."""

import asyncio
from contextlib import closing
from functools import wraps

from gpumatrix.machine.gpus import Gpu
from gpumatrix.machine.locks import GpuLocks
from gpumatrix.machine.scheduler import POLL_SECONDS, Limits, ResourceRequest, Scheduler

SMALL = tuple(Gpu(f"GPU-small-{number}", "Small", "90", 20_000) for number in range(2))
LARGE = tuple(Gpu(f"GPU-large-{number}", "Large", "90", 80_000) for number in range(3))


def in_a_loop(test):
    return wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


class OneRun:
    def __init__(self, locks=None, memory=1000, **limits):
        self.told, self.running, self._tasks = [], {}, {}
        self._scheduler = Scheduler(Limits(memory, **limits), locks, self.told.append)

    async def reserve(self, *requests):
        self._tasks |= {request.label: asyncio.create_task(self._hold(request)) for request in requests}
        return await self.settled()

    async def end(self, label):
        self._tasks[label].cancel()
        return await self.settled()

    async def settled(self):
        """The devices of those that run, by label."""
        for _ in range(10):  # turns of the loop
            await asyncio.sleep(0)
        return self.running

    async def _hold(self, request):
        async with self._scheduler.reserve(request) as ((_, devices),):
            self.running[request.label] = devices
            try:
                await asyncio.Event().wait()
            finally:
                del self.running[request.label]


def locks_in(folder):
    return closing(GpuLocks(folder, [gpu.uuid for gpu in SMALL + LARGE]))


@in_a_loop
async def test_the_largest_starts_first_and_whatever_fits_beside_it():
    run = OneRun(slots=4)
    running = await run.reserve(
        ResourceRequest("small", 1, gpus=1), ResourceRequest("middle", 5, gpus=2), ResourceRequest("large", 9, gpus=3)
    )
    assert running == {"large": ["slot-0", "slot-1", "slot-2"], "small": ["slot-3"]}
    assert await run.end("large") == {"small": ["slot-3"], "middle": ["slot-0", "slot-1"]}


@in_a_loop
async def test_one_job_at_a_time_keeps_the_order_of_the_manifest():
    run = OneRun(jobs=1)
    assert list(await run.reserve(ResourceRequest("a", 1), ResourceRequest("b", 2), ResourceRequest("c", 3))) == ["a"]
    assert list(await run.end("a")) == ["b"]


@in_a_loop
async def test_cores_and_memory_limit_what_runs_side_by_side():
    halves = [ResourceRequest(name, 1, load=0.5) for name in "abc"]
    assert list(await OneRun().reserve(*halves, ResourceRequest("on its own GPU", 0))) == ["a", "b", "on its own GPU"]
    hungry = [
        ResourceRequest("a", 3, memory=600),
        ResourceRequest("b", 2, memory=600),
        ResourceRequest("c", 1, memory=400),
    ]
    assert list(await OneRun(memory=1000).reserve(*hungry)) == ["a", "c"]


@in_a_loop
async def test_what_is_larger_than_the_host_runs_alone():
    assert await OneRun(slots=2).reserve(ResourceRequest("eight", 8, gpus=8), ResourceRequest("one", 1, gpus=1)) == {
        "eight": ["slot-0", "slot-1"]
    }
    assert list(
        await OneRun(memory=10).reserve(ResourceRequest("a", 2, memory=99), ResourceRequest("b", 1, memory=1))
    ) == ["a"]


@in_a_loop
async def test_a_request_that_is_given_up_while_it_waits_takes_nothing():
    run = OneRun(slots=1)
    await run.reserve(ResourceRequest("a", 3, gpus=1), ResourceRequest("b", 2, gpus=1), ResourceRequest("c", 1, gpus=1))
    await run.end("b")
    assert await run.end("a") == {"c": ["slot-0"]}


@in_a_loop
async def test_a_launch_gets_gpus_of_one_model_and_the_smallest_that_will_do(tmp_path):
    for count, wanted in [(2, SMALL), (3, LARGE), (4, SMALL + LARGE[:2])]:
        with locks_in(tmp_path) as locks:
            run = OneRun(locks)
            running = await run.reserve(ResourceRequest("a", 1, count, LARGE + SMALL))
            assert running == {"a": [gpu.uuid for gpu in wanted]}
            await run.end("a")


@in_a_loop
async def test_a_run_waits_for_the_gpus_of_another_and_then_has_the_next_turn(tmp_path):
    with locks_in(tmp_path) as first_locks, locks_in(tmp_path) as second_locks:
        first, second = OneRun(first_locks), OneRun(second_locks)
        await first.reserve(ResourceRequest("early", 2, 2, SMALL), ResourceRequest("next", 1, 2, SMALL))
        assert await second.reserve(ResourceRequest("late", 1, 2, SMALL)) == {}
        (message,) = second.told
        assert message.startswith("late waits for GPUs, behind ") and "early" in message
        assert await first.end("early") == {}
        await asyncio.sleep(2 * POLL_SECONDS)
        assert (list(await second.settled()), first.running) == (["late"], {})
        await first.end("next")
        await second.end("late")


@in_a_loop
async def test_nothing_runs_beside_an_exclusive_request():
    run = OneRun()
    assert list(await run.reserve(ResourceRequest("first", 3), ResourceRequest("alone", 2, exclusive=True))) == [
        "first"
    ]
    assert list(await run.end("first")) == ["alone"]
    assert list(await run.reserve(ResourceRequest("later", 9))) == ["alone"]
    assert list(await run.end("alone")) == ["later"]


@in_a_loop
async def test_the_waits_for_further_parts_count_whole_places_on_each_node():
    scheduler = Scheduler(Limits(0, slots=3), nodes=["n1", "n2"])
    pair, wide = ResourceRequest("pair", 1, gpus=2, seconds=1e6), ResourceRequest("wide", 1, gpus=2, nodes=2)
    assert (scheduler.most_at_once(pair), scheduler.most_at_once(wide)) == (2, 1)
    async with scheduler.reserve(pair) as ((_, devices),):
        assert [wait > 0 for wait in scheduler.waits(pair, ())] == [False, True]
        assert [wait > 0 for wait in scheduler.waits(wide, ())] == [True]
        assert scheduler.waits(pair, devices) == [0]

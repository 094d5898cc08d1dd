"""Learns what each node has, and whether it sees the run's folders."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from gpumatrix.cluster import on_node
from gpumatrix.cluster.available import Node
from gpumatrix.environment.conda import toolchain
from gpumatrix.errors import Unavailable, listed
from gpumatrix.machine.gpus import Gpu, Inventory
from gpumatrix.machine.health import Health
from gpumatrix.machine.host import Host
from gpumatrix.projects import Project
from gpumatrix.runtime.agent import Agent
from gpumatrix.runtime.base import Runtime
from gpumatrix.runtime.plain_job import run_for_output
from gpumatrix.store.paths import cache, python_calling

ANSWER_SECONDS = 45
_WITNESS = ".witness"  # in the cache


class SharedFolder(NamedTuple):
    """A folder that every node must see."""

    title: str
    folder: Path
    remedy: str

    def witness(self) -> str:
        """Chooses what the nodes are to look for: a file in the folder that does not change, or else the folder."""
        with suppress(OSError):
            return str(min((each for each in self.folder.iterdir() if each.is_file()), default=self.folder))
        return str(self.folder)


@dataclass(frozen=True)
class NodeFacts:
    """What a node has said about itself."""

    host: Host
    kernel: str
    address: str
    interface: str
    has_fabric: bool
    stamps: dict[str, int | None]
    lock_problem: str | None  # why it cannot lock the cache's files


def shared_folders(project: Project, results: Path | None) -> list[SharedFolder]:
    cache().mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        (cache() / _WITNESS).touch(exist_ok=False)
    folders = [
        SharedFolder("the source", project.source, "move the checkout to a shared file system"),
        SharedFolder("the cache", cache(), "set GPUMATRIX_CACHE to a shared folder"),
    ]
    if results:
        folders.append(SharedFolder("the results folder", results, "name a shared folder with --out"))
    if project.models and project.models.exists():
        folders.append(SharedFolder("the models folder", project.models, "name a shared folder with --models"))
    return folders


async def inspect_node(
    agent: Agent, node: Node, lists_gpus: bool, neighbour: str | None = None, paths: Sequence[str] = ()
) -> NodeFacts:
    """Asks a node what it has, within what was granted. `neighbour` is the address of another node."""
    question = {"lists_gpus": lists_gpus, "neighbour": neighbour, "paths": paths, "lock": str(cache() / _WITNESS)}
    found = msgspec.convert(await _ask(agent, node.name, "facts", question), NodeFacts)
    host, granted = found.host, node.memory or found.host.memory
    gpus = tuple(replace(gpu, node=node.name) for gpu in host.inventory.gpus)
    problems = tuple(f"{node.name}: {each}" if node.gpus else each for each in host.inventory.problems)
    inventory = replace(host.inventory, gpus=gpus, problems=problems)
    host = Host(min(host.cores, node.cores), min(host.memory, granted), min(host.free_memory, granted), inventory)
    return replace(found, host=host)


async def health(agent: Agent, gpus: Sequence[Gpu]) -> dict[Gpu, Health]:
    """Asks a node for the state of these of its GPUs."""
    answer = await _ask(agent, gpus[0].node, "health", {"gpus": list(map(asdict, gpus))})
    return dict(zip(gpus, msgspec.convert(answer, list[Health]), strict=True))


def require_shared(witnesses: Mapping[SharedFolder, str], node_facts: Mapping[str, NodeFacts]) -> None:
    """Names, all at once, the folders that some node does not see, or cannot lock."""
    problems = []
    for shared, path in witnesses.items():
        if blind := [node for node, each in node_facts.items() if each.stamps[path] != on_node.stamp(path)]:
            problems.append(f"{shared.title}, {shared.folder}, is not shared with {listed(blind)}; {shared.remedy}")
    if without_locks := {node: each.lock_problem for node, each in node_facts.items() if each.lock_problem}:
        problems.append(f"on {listed(without_locks)}, {next(iter(without_locks.values()))}")
    if problems:
        raise Unavailable("\n".join(problems))


def require_plain_cache(runtime: Runtime) -> None:
    """Refuses a cache whose toolchain would be used through a link in /tmp, which the nodes do not have."""
    if not runtime.isolated and toolchain.address(cache()) != cache():
        raise Unavailable(
            f"on a cluster the cache, {cache()}, must have a path without spaces or accents; set GPUMATRIX_CACHE"
        )


def as_one_host(node_facts: Mapping[str, NodeFacts]) -> Host:
    hosts = [each.host for each in node_facts.values()]
    inventories = [host.inventory for host in hosts]
    oldest = min((each for each in inventories if each.driver), key=lambda each: each.cuda, default=Inventory())
    inventory = replace(
        oldest,
        gpus=tuple(gpu for each in inventories for gpu in each.gpus),
        problems=tuple(dict.fromkeys(problem for each in inventories for problem in each.problems)),
        lost=any(each.lost for each in inventories),
    )
    cores, memory = min(host.cores for host in hosts), min(host.memory for host in hosts)
    return Host(cores, memory, min(host.free_memory for host in hosts), inventory, tuple(node_facts))


def neighbours(addresses: Mapping[str, str], names: Iterable[str]) -> dict[str, str | None]:
    """Gives each node the address of another, if there is one."""
    first, *others = names
    return {first: addresses[others[0]] if others else None} | dict.fromkeys(others, addresses[first])


async def _ask(agent: Agent, node: str, function: str, arguments: Mapping[str, Any]) -> Any:
    """Calls a function of `on_node` on that node."""
    said: list[str] = []
    command = [*python_calling("gpumatrix.cluster.on_node:main", sys.executable), function, json.dumps(arguments)]
    await run_for_output(agent, command, ANSWER_SECONDS, said.append)
    output, _, answer = "".join(said).partition(on_node.ANSWER)
    if not answer:
        why = output.strip().rpartition("\n")[2] or f"it gave no answer in {ANSWER_SECONDS} s"
        raise Unavailable(f"node {node} cannot tell what it has ({why}); check `nvidia-smi` and the file systems there")
    return json.loads(answer.partition("\n")[0])

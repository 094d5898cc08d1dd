"""Takes groups of sessions from the host on which they were built to the nodes of a cluster."""

from collections.abc import Sequence
from dataclasses import replace

from gpumatrix.cluster.nodes import Cluster
from gpumatrix.cluster.request import salloc_options
from gpumatrix.environment.conda import toolchain
from gpumatrix.errors import Unavailable
from gpumatrix.machine.gpus import Inventory
from gpumatrix.machine.host import Host
from gpumatrix.manifest.tables import Manifest
from gpumatrix.plan import Options, Plan, place
from gpumatrix.runner.session import SessionRun
from gpumatrix.runtime.base import Runtime
from gpumatrix.store.paths import cache


class AllocationGate:
    """Asks for the nodes once no group has anything left to do without them, so that no GPU idles through a build."""

    def __init__(
        self, cluster: Cluster, manifest: Manifest, options: Options, groups: Sequence[Sequence[SessionRun]]
    ) -> None:
        self.cluster, self._manifest, self._options = cluster, manifest, options
        self._sessions = [session for group in groups for session in group]
        self._busy = {group[0] for group in groups}
        self._is_wanted = self._has_asked = False

    def go_on_without(self, group: Sequence[SessionRun]) -> None:
        """It has failed, or it waits for something that may itself wait for the nodes."""
        self._busy.discard(group[0])
        if self._is_wanted and not self._busy and not self._has_asked:
            self._has_asked = True
            plans = [session.plan for session in self._sessions if not session.error]
            self.cluster.ask_for(salloc_options(self._manifest, plans, self._options, self.cluster.offer))

    async def settle(self, sessions: Sequence[SessionRun]) -> None:
        """Waits for the nodes, and gives the sessions their final plans."""
        self._is_wanted = True
        self.go_on_without(sessions)
        await self.cluster.ready()
        for session in sessions:
            session.take_plan(self._final_plan(session.plan, self.cluster.host))
            session.record.machine |= self._machine()

    def _final_plan(self, hopeful: Plan, host: Host) -> Plan:
        """On the device that it was prepared for, and with no launch that it was not prepared for."""
        device = "gpu" if hopeful.device == "gpu" else self._options.device
        if hopeful.device != "gpu":
            host = replace(host, inventory=Inventory(problems=host.inventory.problems))
        plan = place(self._manifest, hopeful.session, host, device, self._options.any_gpu)
        return replace(
            hopeful,
            gpus=plan.gpus,
            notes=(*hopeful.notes, *host.inventory.problems) if hopeful.device == "gpu" else hopeful.notes,
            left_out=plan.left_out | hopeful.left_out,
            obstacles=plan.obstacles | hopeful.obstacles,
            has_broken_driver=plan.has_broken_driver,
        )

    def _machine(self) -> dict[str, str]:
        cluster, host = self.cluster, self.cluster.host
        return {
            "cores": str(host.cores),
            "memory": f"{round(host.memory / 1024)} GiB",
            "kernel": ", ".join(dict.fromkeys(each.kernel for each in cluster.surveys.values())),
            "driver": host.inventory.driver or "none",
            "cluster": f"Slurm job {cluster.offer.job}",
            "nodes": ", ".join(host.nodes),
        }


def require_plain_cache(runtime: Runtime) -> None:
    """Otherwise the host's toolchain is used through a link in /tmp, which the nodes do not have."""
    if not runtime.isolated and toolchain.address(cache()) != cache():
        raise Unavailable(
            f"on a cluster the cache, {cache()}, must have a path without spaces or accents; set GPUMATRIX_CACHE"
        )

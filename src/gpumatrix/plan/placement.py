"""Decides, from a session and the host's facts, where its launches run and which cannot."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gpumatrix.errors import plural
from gpumatrix.machine.gpus import Gpu, on_each
from gpumatrix.machine.health import driver_remedy
from gpumatrix.machine.host import Host
from gpumatrix.manifest.tables import Manifest
from gpumatrix.matrix import Launch, Session
from gpumatrix.plan.options import Options
from gpumatrix.plan.tailoring import with_options
from gpumatrix.plan.work import build_commands, gpus_needed
from gpumatrix.supervisor.sanitizers import SANITIZERS

ON_ONE_HOST = "the launches for several nodes had all their ranks on one host, so no network between nodes was used"


@dataclass(frozen=True)
class Plan:
    """Where a session's launches run, and which of them cannot."""

    session: Session
    device: str
    gpus: tuple[Gpu, ...] = ()  # the GPUs that run the session's SM
    notes: tuple[str, ...] = ()
    left_out: dict[str, str] = field(default_factory=dict)  # by launch: why, and what to do about it
    obstacles: dict[str, str] = field(default_factory=dict)  # by launch: only why
    env: dict[str, str] = field(default_factory=dict)  # from --env: over each launch's own, and with no placeholders
    build_only: bool = False
    has_broken_driver: bool = False  # neither `optional` nor --allow-skips excuses that

    @property
    def launches(self) -> list[Launch]:
        """Returns the launches that will be made ready, and that will run unless `build_only` is set."""
        return [launch for launch in self.session.unwaived if launch.name not in self.left_out]

    def candidates(self, memory: int, models: Sequence[str] = ()) -> tuple[Gpu, ...]:
        return tuple(gpu for gpu in self.gpus if gpu.holds(memory) and gpu.is_model(models))

    def misses(self, launch: Launch) -> bool:
        """Tells whether a launch is left out, and that counts. An optional one counts only if no other can run."""
        return launch.name in self.left_out and (self.has_broken_driver or not (launch.optional and self.launches))

    def why_not_run(self, launch: Launch) -> str | None:
        if waiver := launch.waiver("skip"):
            return f"waived: {waiver.reason}"
        if self.build_only:
            return "--build-only was given"
        if launch.name in self.left_out and not self.misses(launch):
            return f"it is optional, and {self.obstacles[launch.name]}"
        return self.left_out.get(launch.name)


class _Misfit(NamedTuple):
    obstacle: str
    remedy: str | None = None

    def __str__(self) -> str:
        return f"{self.obstacle}; {self.remedy}" if self.remedy else self.obstacle


def plan_session(manifest: Manifest, session: Session, host: Host, options: Options) -> Plan:
    """Makes the plan that `run` carries out, and that `plan` shows."""
    folded = [launch for launch in session.unwaived if launch.nodes > 1 and options.one_host]
    session = with_options(session, options)
    if options.build_only:
        return Plan(session, "gpu" if options.device == "gpu" else "cpu", env=options.env, build_only=True)
    plan = place(manifest, session, host, options.device, options.any_gpu)
    return replace(plan, env=options.env, notes=(*plan.notes, *([ON_ONE_HOST] if folded else [])))


def place(manifest: Manifest, session: Session, host: Host, device: str, any_gpu: bool = False) -> Plan:
    """Chooses a session's device, and leaves out the launches that do not fit.

    `device` and `any_gpu` are the values of --device and --any-gpu.
    """
    if any_gpu:
        session = replace(session, launches=tuple(replace(launch, gpu_model=()) for launch in session.launches))
    sm = None if any_gpu and not build_commands(manifest, session) else session.sm
    gpus = [gpu for gpu in host.inventory.gpus if gpu.runs(sm) and device != "cpu"]
    session = replace(session, launches=tuple(_with_waivers_for(gpus, launch) for launch in session.launches))
    return _Planner(manifest, session, host, device, sm).plan()


def _with_waivers_for(gpus: Sequence[Gpu], launch: Launch) -> Launch:
    """Adds the waivers of the GPUs' SM. Among several SMs, it keeps the launch to the one with the fewest waivers."""
    if not launch.gpus or not launch.waivers_by_sm:
        return launch
    fitting = [gpu for gpu in gpus if gpu.sm and gpu.holds(launch.gpu_memory) and gpu.is_model(launch.gpu_model)]
    by_sm = {gpu.sm: [each for each in fitting if each.sm == gpu.sm] for gpu in fitting}
    if not by_sm:
        return launch
    waivers = {sm: [each for each in launch.waivers_by_sm if each.sm == sm] for sm in by_sm}
    sm = min(by_sm, key=lambda each: (on_each(by_sm[each], launch.nodes) < launch.gpus_per_node, len(waivers[each])))
    models = tuple(dict.fromkeys(gpu.name for gpu in by_sm[sm])) if len(by_sm) > 1 else launch.gpu_model
    return replace(launch, waivers=(*launch.waivers, *waivers[sm]), waivers_by_sm=(), gpu_model=models)


@dataclass(frozen=True)
class _Planner:
    manifest: Manifest
    session: Session
    host: Host
    device: str
    sm: str | None  # the SM that the GPUs must run

    def plan(self) -> Plan:
        inventory = self.host.inventory
        needs_gpus = any(gpus_needed(self.manifest, launch) for launch in self.session.unwaived)
        wants_gpus = self.device == "gpu" or (needs_gpus and self.device != "cpu")
        if not wants_gpus:
            return self._on_cpu(needs_gpus)
        if fitting := tuple(gpu for gpu in inventory.gpus if gpu.runs(self.sm)):
            return self._leave_out_misfits(Plan(self.session, "gpu", fitting, inventory.problems))
        if self.device == "gpu" or inventory.lost:  # running on the CPU would hide a lost GPU
            return self._without_gpu_launches()
        return self._on_cpu(needs_gpus)

    def _without_gpu_launches(self) -> Plan:
        """Plans only the launches that ask for no GPU."""
        plan = self._leave_out_misfits(Plan(self.session, "cpu"))
        misfit = _Misfit(self._why_no_gpu(), self._remedy())
        unmet = [launch.name for launch in self.session.unwaived if gpus_needed(self.manifest, launch)]
        plan = _leave_out(plan, dict.fromkeys(unmet, misfit))
        return replace(plan, device="cpu" if plan.launches else "gpu", has_broken_driver=self.host.inventory.lost)

    def _on_cpu(self, needs_gpus: bool) -> Plan:
        notes = []
        if needs_gpus and self.manifest.project.cpu:
            compiles = self.session.sm and build_commands(self.manifest, self.session)
            what = f"sm_{self.session.sm} compiled, not executed" if compiles else "no GPU code is executed"
            notes.append(f"{what}: running on the CPU ({self._why_no_gpu()})")
        return self._leave_out_misfits(Plan(self.session, "cpu", notes=tuple(notes)))

    def _leave_out_misfits(self, plan: Plan) -> Plan:
        found = {launch.name: self._misfit(plan, launch) for launch in self.session.unwaived}
        return _leave_out(plan, {name: misfit for name, misfit in found.items() if misfit})

    def _misfit(self, plan: Plan, launch: Launch) -> _Misfit | None:
        if launch.nodes > (len(self.host.nodes) or 1):
            return self._too_few_nodes(launch)
        if launch.host_memory > self.host.memory:
            smallest = "the smallest node" if self.host.nodes else "this host"
            return _Misfit(f"needs {launch.host_memory} MiB of host memory, and {smallest} has {self.host.memory}")
        if misfit := self._nothing_to_sanitize(plan, launch):
            return misfit
        needed = gpus_needed(self.manifest, launch)
        if not needed:
            return None
        if plan.device == "gpu":
            return self._too_few_gpus(plan, launch, needed)
        if self.manifest.project.cpu:
            return None
        return _Misfit(f"needs {plural(needed, 'GPU')}: {self._why_no_gpu()}", self._remedy())

    def _nothing_to_sanitize(self, plan: Plan, launch: Launch) -> _Misfit | None:
        """Refuses a GPU sanitizer without a GPU, since a run on the CPU would look checked."""
        if not launch.sanitize or not SANITIZERS[launch.sanitize].needs_gpu:
            return None
        other_way = "--sanitize valgrind checks the host's memory"
        if not launch.gpus:
            return _Misfit(
                f"{launch.sanitize} checks kernels, and this launch asks for no GPU", f"set `gpus`; {other_way}"
            )
        if plan.device != "gpu":
            return _Misfit(f"{launch.sanitize} needs a GPU: {self._why_no_gpu()}", other_way)
        return None

    def _too_few_gpus(self, plan: Plan, launch: Launch, needed: int) -> _Misfit | None:
        title = self.host.title
        if not plan.candidates(0, launch.gpu_model):
            wanted = " or ".join(launch.gpu_model)
            obstacle = f"needs {plural(needed, 'GPU')} named {wanted}, and {title} has {describe(plan.gpus)}"
            return _Misfit(obstacle, "--any-gpu runs it on those")
        available = on_each(plan.candidates(launch.gpu_memory, launch.gpu_model), launch.nodes)
        if available >= needed or (available and self.manifest.project.share_gpus):
            return None
        of_any_size = on_each(plan.candidates(0, launch.gpu_model), launch.nodes)
        size = f" of {launch.gpu_memory} MiB" if available < of_any_size else ""
        where = f" on each of {launch.nodes} nodes" if launch.nodes > 1 else " on one node" if self.host.nodes else ""
        has = f"{title} has {available} (it has {describe(plan.gpus)})"
        return _Misfit(f"needs {plural(needed, 'GPU')}{size}{where}, and {has}")

    def _too_few_nodes(self, launch: Launch) -> _Misfit:
        if not self.host.nodes:
            remedy = "use --cluster slurm, or --one-host to run all its ranks here"
            return _Misfit(f"needs {launch.nodes} nodes, and this is one host", remedy)
        obstacle = f"needs {launch.nodes} nodes, and can have {len(self.host.nodes)}"
        return _Misfit(obstacle, "use a larger allocation or partition")

    def _why_no_gpu(self) -> str:
        inventory = self.host.inventory
        if self.device == "cpu":
            return "--device cpu was given"
        if inventory.gpus and not inventory.lost:
            return f"sm_{self.session.sm} code does not run on {self.host.title}'s {describe(inventory.gpus)}"
        return "; ".join(inventory.problems) or f"{self.host.title} has no GPU"

    def _remedy(self) -> str:
        gpus = self.host.inventory.gpus
        first = f"choose a session for SM {gpus[0].sm}" if gpus else "use a host with a GPU (see `gpumatrix doctor`)"
        if self.host.inventory.lost:
            first = driver_remedy(" ".join(self.host.inventory.problems)) or "mend the driver (see `nvidia-smi`)"
        elif self.host.nodes:
            first = "ask for GPUs that suit it, with --slurm-args or for your own allocation"
        if gpus and not self.manifest.project.cpu and not build_commands(self.manifest, self.session):
            return f"{first}, or use --any-gpu"
        return f"{first}, or use {'--device cpu' if self.manifest.project.cpu else '--build-only'}"


def _leave_out(plan: Plan, misfits: dict[str, _Misfit]) -> Plan:
    return replace(
        plan,
        left_out=plan.left_out | {name: str(misfit) for name, misfit in misfits.items()},
        obstacles=plan.obstacles | {name: misfit.obstacle for name, misfit in misfits.items()},
    )


def describe(gpus: tuple[Gpu, ...]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in Counter(map(str, gpus)).items())

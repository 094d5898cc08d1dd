"""Decides, from a session and the host's facts, where its launches run and which cannot. It touches nothing."""

from collections import Counter
from dataclasses import dataclass, field, replace

from gpumatrix.gpus import Gpu
from gpumatrix.host import Host
from gpumatrix.manifest import steps_in_order
from gpumatrix.matrix import Launch, Session
from gpumatrix.placeholders import used
from gpumatrix.tables import Manifest


@dataclass(frozen=True)
class Plan:
    session: Session
    device: str
    gpus: tuple[Gpu, ...] = ()  # those that run the session's SM
    notes: tuple[str, ...] = ()
    left_out: dict[str, str] = field(default_factory=dict)  # reasons, by launch

    @property
    def launches(self) -> list[Launch]:
        """Those that will run."""
        return [each for each in self.session.launches if each.name not in self.left_out and not each.waiver("skip")]

    def candidates(self, memory: int) -> tuple[Gpu, ...]:
        return tuple(gpu for gpu in self.gpus if gpu.holds(memory))


def build_axes(manifest: Manifest, session: Session) -> dict[str, str]:
    """The axes that keep builds apart: the SM, and any other that [build] mentions."""
    mentioned = used(manifest.build.run, manifest.build.env, manifest.build.inputs) if session.table.build else set()
    return {axis: value for axis, value in session.axes.items() if axis == "sm" or axis in mentioned}


def build_key(manifest: Manifest, session: Session) -> tuple[object, ...]:
    """Sessions with the same key share an environment and a build."""
    return (session.table.stage, session.table.build, *build_axes(manifest, session).items())


def place(manifest: Manifest, session: Session, host: Host, device: str) -> Plan:
    """`device` is the value of --device."""
    fitting = () if device == "cpu" else tuple(gpu for gpu in host.inventory.gpus if gpu.runs(session.sm))
    wanted = [launch for launch in session.launches if not launch.waiver("skip")]
    needs_gpus = any(gpus_needed(manifest, launch) for launch in wanted)
    if fitting and (needs_gpus or device == "gpu"):
        plan = Plan(session, "gpu", fitting, host.inventory.problems)
    elif device == "gpu" or (device == "auto" and needs_gpus and host.inventory.lost):  # the CPU would hide that
        reason = f"{_why_no_gpu(session, host, device)}; {_remedy(manifest, host)}"
        return Plan(session, "gpu", left_out={launch.name: reason for launch in wanted})
    else:
        plan = Plan(session, "cpu")
    reasons = {launch.name: _cannot_hold(manifest, plan, launch, host, device) for launch in wanted}
    plan = replace(plan, left_out={name: reason for name, reason in reasons.items() if reason})
    if plan.device == "cpu" and needs_gpus and manifest.project.cpu:
        compiled = session.sm and session.table.build and manifest.build.run
        what = f"sm_{session.sm} compiled, not executed" if compiled else "no GPU code is executed"
        return replace(plan, notes=(f"{what}: running on the CPU ({_why_no_gpu(session, host, device)})",))
    return plan


def gpus_needed(manifest: Manifest, launch: Launch) -> int:
    """By the launch or by its preparation."""
    steps = steps_in_order(manifest, launch.needs) if launch.needs else []
    return max([launch.gpus, *(manifest.prepare[name].gpus for name in steps)])


def _cannot_hold(manifest: Manifest, plan: Plan, launch: Launch, host: Host, device: str) -> str | None:
    if launch.host_memory > host.memory:
        return f"needs {launch.host_memory} MiB of host memory, and this host has {host.memory}"
    needed = gpus_needed(manifest, launch)
    if not needed or (plan.device == "cpu" and manifest.project.cpu):
        return None
    if plan.device == "cpu":
        return f"needs {plural(needed, 'GPU')}: {_why_no_gpu(plan.session, host, device)}; {_remedy(manifest, host)}"
    available = len(plan.candidates(launch.gpu_memory))
    if available >= needed or (available and manifest.project.share_gpus):
        return None
    size = f" of {launch.gpu_memory} MiB" if available < len(plan.gpus) else ""
    return f"needs {plural(needed, 'GPU')}{size}, and this host has {available} (it has {describe(plan.gpus)})"


def _why_no_gpu(session: Session, host: Host, device: str) -> str:
    if device == "cpu":
        return "--device cpu was given"
    if host.inventory.gpus and not host.inventory.lost:
        return f"sm_{session.sm} code does not run on this host's {describe(host.inventory.gpus)}"
    return "; ".join(host.inventory.problems) or "this host has no GPU"


def _remedy(manifest: Manifest, host: Host) -> str:
    gpus = host.inventory.gpus
    first = f"choose a session for SM {gpus[0].sm}" if gpus else "use a host with a GPU (see `gpumatrix doctor`)"
    return f"{first}, or use {'--device cpu' if manifest.project.cpu else '--build-only'}"


def describe(gpus: tuple[Gpu, ...]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in Counter(map(str, gpus)).items())


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"

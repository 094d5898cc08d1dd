"""How this machine differs from the recorded one."""

from collections.abc import Iterator, Mapping

from gpumatrix import __version__
from gpumatrix.machine.host import Host
from gpumatrix.plan import Plan, describe
from gpumatrix.reports.summary import Line
from gpumatrix.results import Record
from gpumatrix.supervisor import launchers
from gpumatrix.supervisor.probes.environment_probe import UNKNOWN

MOST_PACKAGES = 30
_OF_HOST = ("gpus", "driver")
_TOOLCHAINS = {"pinned": "the pinned toolchain", "path": "the tools on PATH"}


def of_host(recorded: Record, host: Host, plan: Plan) -> Iterator[Line]:
    """What is known before anything is built."""
    gpus = plan.gpus or (host.inventory.gpus if recorded.device == "gpu" else ())
    there = {name: recorded.machine[name] for name in _OF_HOST if name in recorded.machine}
    there |= {"device": recorded.device, "sm": recorded.sm or "none", "gpumatrix": recorded.version}
    here = {"gpus": describe(gpus) or "none", "driver": host.inventory.driver or "none", "device": plan.device}
    here |= {"sm": plan.session.sm or "none", "gpumatrix": __version__}
    yield from _table("GPUs and driver", _changes(there, {name: here[name] for name in there}))


def of_environment(recorded: Record, now: Record) -> Iterator[Line]:
    if "environment" not in recorded.machine or "environment" not in now.machine:
        return  # one of the two runs ended before it had an environment
    packages = _changes(recorded.packages, now.packages, "package ")
    if recorded.versions and now.versions and recorded.versions.conda and now.versions.conda:
        there, here = (dict(pin.split("=", 1) for pin in each.conda) for each in (recorded.versions, now.versions))
        packages += _changes(there, here, "conda package ")
    more = [f"and {len(packages) - MOST_PACKAGES} more packages"] if len(packages) > MOST_PACKAGES else []
    changes = _changes(_environment(recorded), _environment(now)) + packages[:MOST_PACKAGES] + more
    yield from _table("image, tools, packages and limits", changes)


def _environment(record: Record) -> dict[str, str]:
    facts = {"runtime": record.runtime} | {name: each for name, each in record.machine.items() if name not in _OF_HOST}
    if facts.get("mpi", UNKNOWN) != UNKNOWN:
        facts.setdefault("launcher", launchers.DEFAULT.title)  # an older record has no other
    # Its description also says why it was chosen, which is no difference.
    facts["environment"] = "an image" if "image" in facts else _TOOLCHAINS.get(record.toolchain or "", "unknown")
    return facts


def _changes(there: Mapping[str, str], here: Mapping[str, str], prefix: str = "") -> list[str]:
    return [
        f"{prefix}{name:.60}: {there.get(name, 'none'):.200} there, {here.get(name, 'none')} here".replace("\n", " ")
        for name in {**there, **here}
        if there.get(name) != here.get(name)
    ]


def _table(what: str, changes: list[str]) -> Iterator[Line]:
    yield f"{what}: {'this machine differs from the record' if changes else 'as recorded'}", "bold" if changes else ""
    yield from ((f"  {change}", "yellow") for change in changes)

"""Chooses the versions of every environment of a manifest anew, for its lock."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpumatrix.environment import lock_file
from gpumatrix.environment.conda import choices, solving, toolchain
from gpumatrix.environment.images import recipes
from gpumatrix.environment.lock_file import LockEntry
from gpumatrix.environment.wanted import EnvironmentSpec, asked_by
from gpumatrix.errors import UsageError
from gpumatrix.manifest.tables import Image
from gpumatrix.matrix import Session, expand
from gpumatrix.plan.options import Options
from gpumatrix.progress import Noted, RunEventHandler
from gpumatrix.projects import Project
from gpumatrix.results import Record
from gpumatrix.runner.run import MatrixRun
from gpumatrix.store.locks import using
from gpumatrix.store.paths import cache
from gpumatrix.store.pins import Pins, this_platform


class LockFailed(Exception):
    def __init__(self, record: Record) -> None:
        self.record = record  # it says why


def lock_entries(project: Project, runtime: str | None, listener: RunEventHandler) -> list[LockEntry]:
    """Chooses the lock's entries for this platform."""
    entries = []
    if warning := toolchain.unpinned_platform():
        listener(Noted(warning, once=True))
    for session, wanted in _different_environments(project):
        listener(Noted(f"choosing the versions for {session.name}"))
        has_toolchain = recipes.has_toolchain(project, session.image)
        variants = toolchain.variants_of(session.table.stage)
        conda = {variant: _conda(wanted, variant) if has_toolchain else () for variant in variants}
        # The variants of one stage have the same Python, so pip need not choose beside torch's large CUDA build.
        of_pip = _pip(project, session, runtime, listener) if wanted.requirements else Pins()
        for variant in variants:
            pins = replace(of_pip, asked=wanted.asked, platform=this_platform(), variant=variant, conda=conda[variant])
            entries.append(LockEntry(session.name, lock_file.image_key(session.image), pins))
    return entries


def still_fitting(project: Project, new: Sequence[LockEntry]) -> list[LockEntry]:
    """Returns the entries that the present lock has for other platforms."""
    try:
        old = lock_file.read_lock(project.root) or []
    except UsageError:  # a damaged one is replaced
        return []
    asked = {entry.pins.asked for entry in new}
    return [entry for entry in old if entry.pins.platform != this_platform() and entry.pins.asked in asked]


def _different_environments(project: Project) -> Iterator[tuple[Session, EnvironmentSpec]]:
    """Yields each distinct environment, with the first session that has it."""
    seen = set()
    for session in expand(project.manifest):
        wanted = asked_by(project, session)
        key = (wanted.asked, session.table.stage, lock_file.image_key(session.image))
        if wanted.asked and session.launches and key not in seen:
            seen.add(key)
            yield session, wanted


def _conda(wanted: EnvironmentSpec, variant: str) -> tuple[str, ...]:
    if wanted.fits_pinned_toolchain:
        return tuple(sorted(set(toolchain.pins(variant, "conda"))))
    return solving.choose(choices.request_for(wanted, variant))


def _pip(project: Project, session: Session, runtime: str | None, listener: RunEventHandler) -> Pins:
    """Installs pip's packages to learn their versions. The host's toolchain has all of the built-in image."""
    launch = replace(session.launches[0], needs=(), waivers=())
    bare = replace(session, table=replace(session.table, build=False), launches=(launch,))
    if not runtime and session.image == Image():
        runtime = "host"
    with using(cache() / "scratch" / "lock") as out:
        options = Options(runtime=runtime, toolchain="pinned", build_only=True, locking=True, out=out)
        (record,) = MatrixRun(project, [bare], options, listener).execute()
    if record.exit_code or not record.versions:
        raise LockFailed(record)
    return record.versions

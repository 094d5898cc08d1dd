"""Reads what a session's [environment] asks for, and the versions to which a lock or a record holds it."""

from dataclasses import dataclass, field, replace

from gpumatrix.environment import lock_file
from gpumatrix.environment.requirements import Requirements, read_requirements
from gpumatrix.errors import UsageError
from gpumatrix.manifest.tables import Packages
from gpumatrix.matrix import Session
from gpumatrix.matrix.project import Project
from gpumatrix.plan.options import Options
from gpumatrix.store.paths import digest
from gpumatrix.store.pins import PINNED_CUDA, PINNED_MPI, PINNED_PLATFORM, Pins, this_platform
from gpumatrix.supervisor.probes.environment_probe import UNKNOWN, Facts


@dataclass(frozen=True)
class EnvironmentSpec:
    packages: Packages
    requirements: Requirements = field(default_factory=Requirements)
    asked: str = ""  # a hash of packages and requirements, the same in every clone; empty where they ask for nothing
    pins: Pins = Pins()
    is_locked: bool = False  # else any pins are a record's

    @property
    def mpi(self) -> str:
        return self.packages.mpi or PINNED_MPI

    @property
    def cuda(self) -> int:
        return self.packages.cuda or PINNED_CUDA

    @property
    def needs_toolchain(self) -> bool:
        """Whether the built-in toolchain is needed, whatever tools the host has."""
        return bool(self.packages.mpi or self.packages.cuda or self.packages.conda)

    @property
    def fits_pinned_toolchain(self) -> bool:
        same_choices = (self.mpi, self.cuda, this_platform()) == (PINNED_MPI, PINNED_CUDA, PINNED_PLATFORM)
        return same_choices and not self.packages.conda


EMPTY_SPEC = EnvironmentSpec(Packages())


def asked_by(project: Project, session: Session) -> EnvironmentSpec:
    """Reads a session's [environment], without any pins."""
    packages = session.environment
    requirements = read_requirements(packages, project.root, project.manifest.origin)
    if not (packages.mpi or packages.cuda or packages.conda or requirements):
        return EnvironmentSpec(packages, requirements)
    asked = digest(packages.mpi, packages.cuda, sorted(packages.conda), requirements.portable())
    return EnvironmentSpec(packages, requirements, asked)


def wanted_by(project: Project, session: Session, variant: str, options: Options) -> EnvironmentSpec:
    """Reads a session's [environment], with the pins of the lock or of the record that is repeated."""
    wanted = asked_by(project, session)
    if options.locking:
        return wanted
    if wanted.asked and (entries := lock_file.read_lock(project.root)) is not None:
        return replace(wanted, pins=_locked_pins(entries, project, session, variant, wanted.asked), is_locked=True)
    recorded = options.pins
    if not recorded or recorded.asked != wanted.asked:
        return wanted
    if (recorded.platform, recorded.variant) != (this_platform(), variant):
        recorded = replace(recorded, conda=())
    return replace(wanted, pins=recorded)


def unmet_choices(packages: Packages, facts: Facts) -> list[str]:
    """The MPI and the CUDA that the manifest asks for, where the probed tools are others."""
    unmet = []
    mpi = facts["launcher"] if facts["tools"].get("mpi", UNKNOWN) != UNKNOWN else None
    if packages.mpi and packages.mpi != mpi:
        unmet.append(f"the {packages.mpi} of environment.mpi")
    if packages.cuda and not facts["tools"].get("cuda", "").startswith(f"{packages.cuda}."):
        unmet.append(f"the nvcc {packages.cuda} of environment.cuda")
    return unmet


def _locked_pins(
    entries: list[lock_file.LockEntry], project: Project, session: Session, variant: str, asked: str
) -> Pins:
    """Picks the lock's pins for a session. Those of another image will do, as with --image."""
    path = project.root / lock_file.FILE_NAME
    fitting = [entry for entry in entries if (entry.pins.variant, entry.pins.asked) == (variant, asked)]
    if not fitting:
        raise UsageError(
            f"{path} is stale: it no longer fits the [environment] of {session.name}, or its requirements files; "
            f"{lock_file.REMEDY}"
        )
    here = [entry for entry in fitting if entry.pins.platform == this_platform()]
    if not here:
        raise UsageError(f"{path} has no versions for {this_platform()}; {lock_file.REMEDY} on this machine")
    image = lock_file.image_key(session.image)
    return next((entry for entry in here if entry.image == image), here[0]).pins

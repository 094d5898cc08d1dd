"""A project: a manifest, and the folders that it speaks of."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpumatrix.manifest.tables import Manifest, Waiver
from gpumatrix.matrix.sessions import Session


class ProjectHook:
    """Lets a built-in project take part in a run. This base class adds nothing, which suits a plain manifest."""

    def narrow(self, sessions: list[Session], fits_host: Callable[[Session], bool], any_gpu: bool) -> list[Session]:
        """Has the last word on which of the selected sessions and launches run."""
        return sessions

    def check_sessions(self, sessions: Sequence[Session]) -> None:
        """Refuses sessions that cannot run, before anything is built."""

    def check_selection(self, patterns: Sequence[str], sessions: Sequence[Session]) -> None:
        """Refuses a run in which these globs, or the sessions that they give, lack something that they should have."""

    def remarks(self, sessions: Sequence[Session]) -> Iterable[str]:
        """Returns what the user should know of the chosen sessions."""
        return ()


@dataclass(frozen=True)
class Project:
    manifest: Manifest
    root: Path  # {project}: the project's own files
    source: Path  # {source}: the code under test
    models: Path | None = None
    own_waivers: tuple[Waiver, ...] = ()  # the manifest's waivers that the user wrote
    # A built-in project sets the rest.
    recorded_options: dict[str, str] = field(default_factory=dict)  # its own, for the record's `settings.checkout`
    package: str | None = None  # describes what is under test, where that is not built from the source
    warnings: tuple[str, ...] = ()  # told whenever sessions are chosen
    hook: ProjectHook = ProjectHook()

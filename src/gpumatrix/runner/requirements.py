"""The paths that launches and their prepare steps declare under `requires`."""

from collections.abc import Iterable
from pathlib import Path

from gpumatrix.errors import Unavailable
from gpumatrix.manifest.placeholders import fill
from gpumatrix.plan import Plan, prepare_steps
from gpumatrix.projects import Project
from gpumatrix.workspace.folders import fixed_folders


def requirements(project: Project, plans: Iterable[Plan]) -> dict[Path, str]:
    """The paths under `requires`, each with its text in the manifest."""
    required = {}
    for plan in plans:
        values = fixed_folders(project) | plan.session.axes
        for text in _required_texts(project, plan):
            required[project.source / fill(text, values)] = text
    return required


def _required_texts(project: Project, plan: Plan) -> list[str]:
    # Where nothing fits this host, what else is missing is worth knowing too.
    launches = plan.launches or [each for each in plan.session.launches if each.name in plan.left_out]
    steps = [project.manifest.prepare[name] for name in prepare_steps(project.manifest, launches)]
    of_steps = [text for step in steps for text in step.requires]
    return of_steps + [text for launch in launches for text in launch.requires]


def check_requirements(project: Project, plans: Iterable[Plan]) -> None:
    """Lists all that is missing at once, before anything is built."""
    missing = []
    for path, text in requirements(project, plans).items():
        if not path.exists():
            has_no_folder = "{models}" in text and not project.models
            missing.append(Path(text) if has_no_folder else path)
    if missing:
        listed = "".join(f"\n  {path}" for path in dict.fromkeys(missing))
        raise Unavailable(
            f"the chosen launches need files that are missing:{listed}\nFetch them, or name their folder with --models."
        )

"""Says which images a project needs. A tag is a hash of the image's inputs, so an existing one is up to date."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

from gpumatrix import sources
from gpumatrix.environment import toolchain
from gpumatrix.errors import UsageError
from gpumatrix.paths import bundled, cache, digest, read_state, write_whole
from gpumatrix.project import Project

PARENT_ARGUMENT = "GPUMATRIX_IMAGE"
_COPY = re.compile(r"^\s*(?:COPY|ADD)\s+((?:--\S+\s+)*)(.*)$", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class Recipe:
    tag: str
    dockerfile: str | None = None  # None: a ready image, to be pulled
    variant: str | None = None  # of the toolchain that makes up the context of a built-in image
    context: str | None = None
    target: str | None = None
    arguments: dict[str, str] = field(default_factory=dict)


def chain(project: Project, variant: str) -> list[Recipe]:
    """The image for a session, after those that it builds on."""
    image = project.manifest.image
    if image.name:
        return [Recipe(image.name)]
    if not image.dockerfile:
        return built_in(variant)
    dockerfile, context = project.root / image.dockerfile, project.root / (image.context or ".")
    for key, path, exists in (("dockerfile", dockerfile, dockerfile.is_file()), ("context", context, context.is_dir())):
        if not exists:
            raise UsageError(
                f"{project.manifest.origin}: image.{key}: {path} does not exist; give it relative to the manifest"
            )
    text = dockerfile.read_text("utf-8-sig", errors="replace")
    parents = built_in(variant) if re.search(rf"^\s*ARG\s+{PARENT_ARGUMENT}\b", text, re.MULTILINE) else []
    arguments = ({PARENT_ARGUMENT: parents[-1].tag} if parents else {}) | image.build_args
    name = re.sub(r"[^a-z0-9]+", "-", project.manifest.project.name.lower()).strip("-") or "project"
    tag = f"gpumatrix-project-{name}:{digest(text, image.target, arguments, _copied(text, context))}"
    return [*parents, Recipe(tag, str(dockerfile), None, str(context), image.target, arguments)]


def built_in(variant: str) -> list[Recipe]:
    parents = [] if variant == "cpp" else built_in("cpp")
    dockerfile = bundled() / "docker" / ("torch.Dockerfile" if parents else "Dockerfile")
    arguments = {PARENT_ARGUMENT: parents[-1].tag} if parents else {}
    tag = f"gpumatrix-{variant}:{digest(dockerfile.read_text(), toolchain.identity(variant), arguments)}"
    return [*parents, Recipe(tag, str(dockerfile), variant, arguments=arguments)]


def _copied(dockerfile: str, context: Path) -> dict[str, int | str]:
    """The content of what the Dockerfile takes from its context; all of it, where that is not plain to see."""
    patterns = [".dockerignore", *(["."] if "--mount" in dockerfile else [])]
    for flags, operands in _COPY.findall(re.sub(r"\\\s*\n", " ", dockerfile)):
        try:
            words = json.loads(operands) if operands.startswith("[") else operands.split()
        except ValueError:
            words = [".", ""]
        if "--from" not in flags:
            patterns += ["." if "$" in word else word.lstrip("/") for word in words[:-1]]
    memo = cache() / "state" / f"context-{digest(context, patterns)}.json"
    files = sources.index(sources.files_in(sources.expand(context, patterns)), read_state(memo))
    write_whole(memo, json.dumps(files))
    return {str(Path(path).relative_to(context)): content for path, content in sources.contents(files).items()}


def stamp(tag: str) -> Path:
    """Exists for the images that this cache built, which are the only ones that `clean` removes."""
    return cache() / "images" / tag.replace("/", "_")


def mark_built(tag: str) -> None:
    write_whole(stamp(tag), tag)


def mark_used(tag: str) -> None:
    if stamp(tag).exists():
        stamp(tag).touch()

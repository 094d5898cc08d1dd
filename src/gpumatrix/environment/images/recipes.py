"""Says which images a project needs. A tag is a hash of the image's inputs, so an existing one is up to date."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpumatrix.environment.conda import toolchain
from gpumatrix.errors import UsageError
from gpumatrix.manifest.tables import Image
from gpumatrix.matrix.project import Project
from gpumatrix.store import sources
from gpumatrix.store.limits import read_text
from gpumatrix.store.paths import bundled, cache, digest, read_state, write_whole

PARENT_ARGUMENT = "GPUMATRIX_IMAGE"
APT_BASE_LABEL = "gpumatrix.apt-base"  # the system under the toolchain did not come from a registry
TOOLCHAIN_SETTINGS = (
    "ENV PATH=/opt/gpumatrix/bin:/usr/local/nvidia/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64",
)
_COPY = re.compile(r"^\s*(?:COPY|ADD)\s+((?:--\S+\s+)*)(.*)$", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class Recipe:
    tag: str
    dockerfile: str | None = None  # None: the toolchain, or else a ready image
    variant: str | None = None  # of the built-in toolchain
    context: str | None = None
    target: str | None = None
    arguments: dict[str, str] = field(default_factory=dict)
    conda: Sequence[str] = ()  # the toolchain's packages, where they are not those of constraints/


def has_toolchain(project: Project, image: Image) -> bool:
    """Whether the image is the built-in one, or builds on that."""
    if not image.dockerfile:
        return not image.name
    text = read_text(_path(project, "dockerfile", image.dockerfile))
    return bool(re.search(rf"^\s*ARG\s+{PARENT_ARGUMENT}\b", text, re.MULTILINE))


def _path(project: Project, key: str, name: str) -> Path:
    path = project.root / name
    if not (path.is_file() if key == "dockerfile" else path.is_dir()):
        raise UsageError(
            f"{project.manifest.origin}: image.{key}: {path} does not exist; give it relative to the manifest"
        )
    return path


def chain(project: Project, variant: str, image: Image, conda: Sequence[str]) -> list[Recipe]:
    """The recipe of a session's image, after those that it builds on."""
    if image.name:
        return [Recipe(image.name)]
    if not image.dockerfile:
        return built_in(variant, conda)
    dockerfile = _path(project, "dockerfile", image.dockerfile)
    context = _path(project, "context", image.context or ".")
    text = read_text(dockerfile)
    parents = built_in(variant, conda) if has_toolchain(project, image) else []
    arguments = ({PARENT_ARGUMENT: parents[-1].tag} if parents else {}) | image.build_args
    name = re.sub(r"[^a-z0-9]+", "-", project.manifest.project.name.lower()).strip("-") or "project"
    inputs = [text, image.target, arguments, _copied(text, context)]
    if (ignore := ignore_file(dockerfile, context)) != context / ".dockerignore":
        inputs.append(read_text(ignore))
    tag = f"gpumatrix-project-{name}:{digest(*inputs)}"
    return [*parents, Recipe(tag, str(dockerfile), None, str(context), image.target, arguments)]


def built_in(variant: str, conda: Sequence[str] = ()) -> list[Recipe]:
    identity = digest(base()[0], toolchain.identity(variant, conda), toolchain_settings(conda))
    tools = Recipe(f"gpumatrix-toolchain-{variant}:{identity}", variant=variant, conda=conda)
    context = bundled() / "docker"
    text = (context / "Dockerfile").read_text()
    tag = f"gpumatrix-{variant}:{digest(text, tools.tag, _copied(text, context))}"
    return [
        tools,
        Recipe(tag, str(context / "Dockerfile"), variant, str(context), None, {"GPUMATRIX_TOOLCHAIN": tools.tag}),
    ]


def toolchain_settings(conda: Sequence[str]) -> tuple[str, ...]:
    """The image's ENV lines. Without CMAKE_PREFIX_PATH, CMake would look for added packages in /usr first."""
    return (*TOOLCHAIN_SETTINGS, "ENV CMAKE_PREFIX_PATH=/opt/gpumatrix") if conda else TOOLCHAIN_SETTINGS


def base() -> tuple[str, bool]:
    """The image under the toolchain, and whether the user chose it."""
    chosen = os.environ.get("GPUMATRIX_BASE_IMAGE")
    return chosen or (bundled() / "constraints/base-image.txt").read_text().strip(), bool(chosen)


def ignore_file(dockerfile: Path, context: Path) -> Path:
    """The ignore file that counts. A Dockerfile's own replaces that of the context."""
    own = dockerfile.with_name(f"{dockerfile.name}.dockerignore")
    return own if own.is_file() else context / ".dockerignore"


def _copied(dockerfile: str, context: Path) -> dict[str, str]:
    """The content of what the Dockerfile takes from its context; all of it, where that is not plain to see."""
    patterns = [".dockerignore", *(["."] if "--mount" in dockerfile else [])]
    for flags, operands in _COPY.findall(re.sub(r"\\\s*\n", " ", dockerfile)):
        try:
            words = json.loads(operands) if operands.startswith("[") else operands.split()
        except ValueError:
            words = [".", ""]
        if "--from" not in flags:
            patterns += ["." if "$" in word else word.lstrip("/") for word in words[:-1]]
    files = sources.scan(sources.expand(context, patterns)).index
    return {str(Path(path).relative_to(context)): content for path, content in sources.contents(files).items()}


def stamp(tag: str) -> Path:
    """The file that marks an image as built by this cache. `clean` removes no other images."""
    return cache() / "images" / tag.replace("/", "_")


def mark_built(tag: str) -> None:
    write_whole(stamp(tag), tag)


def mark_used(tag: str) -> None:
    if stamp(tag).exists():
        stamp(tag).touch()


class UnpackedImage:
    """An image as a folder in the cache, which an engine without a daemon runs from any node that sees it.

    Its key starts with the image's name, and changes whenever its content does.
    """

    def __init__(self, key: str) -> None:
        name = re.sub(r"\W+", "-", key.rpartition("/")[2].partition(":")[0])[:40]
        self.folder = cache() / "unpacked" / f"{name}-{digest(key)}"
        self.root, self.scratch = self.folder / "root", self.folder / "scratch"
        self._description = self.folder / "image.json"  # written last

    def is_finished(self) -> bool:
        return "env" in read_state(self._description)

    def finish(self, settings: Iterable[str], is_from_apt: bool = False) -> None:
        """Marks the image as whole, and stores its variables, given as NAME=VALUE."""
        write_whole(self._description, json.dumps({"env": list(settings), "apt": is_from_apt}))

    def settings(self) -> list[str]:
        return list(read_state(self._description)["env"])

    def is_from_apt(self) -> bool:
        """Whether the system under the toolchain came from apt, not from a registry."""
        return bool(read_state(self._description).get("apt"))

"""Finds the conda packages of the built-in toolchain, and the images that hold them, for any runtime."""

from typing import NamedTuple

from gpumatrix.environment.conda import choices, toolchain
from gpumatrix.environment.images import recipes
from gpumatrix.environment.wanted import EnvironmentSpec
from gpumatrix.errors import UsageError
from gpumatrix.manifest.tables import Image
from gpumatrix.matrix.project import Project
from gpumatrix.runtime.agent import in_thread
from gpumatrix.runtime.base import Worker


async def conda_pins(wanted: EnvironmentSpec, variant: str, work: Worker) -> tuple[str, ...]:
    """Chooses the toolchain's conda packages. Returns none where those of constraints/ will do."""
    pinned = set(toolchain.pins(variant, "conda"))
    if wanted.is_locked and wanted.pins.conda:
        pins = wanted.pins.conda
    elif wanted.fits_pinned_toolchain and pinned.issuperset(wanted.pins.conda):
        return ()
    else:
        pins = await _chosen(choices.request_for(wanted, variant), work)
    return () if set(pins) == pinned else pins


class ImageChain(NamedTuple):
    recipes: list[recipes.Recipe]
    conda: tuple[str, ...]
    has_toolchain: bool


async def image_chain(
    project: Project, chosen: Image, variant: str, work: Worker, wanted: EnvironmentSpec
) -> ImageChain:
    """Finds the recipes of an image and of its parents, for any container engine."""
    has_toolchain = recipes.has_toolchain(project, chosen)
    if wanted.packages.conda and not has_toolchain:
        raise UsageError(
            f"environment.conda cannot add to {chosen.name or chosen.dockerfile}, which does not build on the "
            f"built-in image; start a Dockerfile FROM ${{{recipes.PARENT_ARGUMENT}}}, or leave one of the two out"
        )
    conda = await conda_pins(wanted, variant, work) if has_toolchain else ()
    chain = await in_thread(recipes.chain, project, variant, chosen, conda)
    return ImageChain(chain, conda, has_toolchain)


async def _chosen(request: choices.CondaRequest, work: Worker) -> tuple[str, ...]:
    usual = choices.recall(request._replace(recorded=()))
    if usual and usual == request.recorded:
        return usual
    if not choices.recall(request):
        await work("package list", "gpumatrix.environment.conda.solving:choose", {"request": request})
    return choices.recall(request)

"""Reads Pyxis' options. Its image becomes the run's, so that the build and the ranks are in the same one."""

import os
import re
from collections.abc import Sequence

from gpumatrix.errors import UsageError

_OPTION = re.compile(r"--((?:no-)?container[a-z-]*)(?:=(.*))?", re.DOTALL)
_VARIABLE = re.compile(r"(?:SLURM_SPANK_)?_SLURM_SPANK_OPTION_pyxis_(\w+)|PYXIS_(CONTAINER_\w+)|SALLOC_(CONTAINER\w*)")
_IMAGE = "container-image"
# A run's containers are like this anyway.
_FOLLOWED = ("no-container-mount-home", "no-container-remap-root", "no-container-entrypoint", "container-writable")
_IN_ITS_PLACE = {
    "container-mounts": "gpumatrix mounts the source itself, and takes further `mounts` under [container]",
    "container-mount-home": "name the folders that the tests need as `mounts` under [container]",
    "container-workdir": "a launch has `cwd` for that",
    "container-env": "pass variables with --env, or with `pass-env` under [project]",
}


def take_image(arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    """Returns the image that salloc's options or our own job name, and the options without those of Pyxis."""
    image, others, words = _image_in_variables(), [], iter(arguments)
    for word in words:
        if not (found := _OPTION.fullmatch(word)):
            others.append(word)
        elif found[1] == _IMAGE:
            image = next(words, "") if found[2] is None else found[2]
        else:
            _require_followed(found[1], "leave it out of --slurm-args")
    if image == "":
        raise UsageError(f"--{_IMAGE} in --slurm-args has no value; name an image or a .sqsh file")
    return image, others


def _image_in_variables() -> str | None:
    """salloc and sbatch hand a job their options as variables. Those count before Pyxis' own, which sort first."""
    image = None
    for variable, value in sorted(os.environ.items()):
        if not (found := _VARIABLE.fullmatch(variable)):
            continue
        name = (found[1] or found[2] or found[3]).lower().replace("_", "-")
        if name == _IMAGE:
            image = value
        elif found[2] and value.lower() in ("0", "n", "no", "false"):
            continue
        else:
            _require_followed(name, f"unset {variable}")
    return image


def _require_followed(name: str, how: str) -> None:
    if name not in _FOLLOWED:
        instead = f": {_IN_ITS_PLACE[name]}" if name in _IN_ITS_PLACE else ""
        raise UsageError(f"gpumatrix starts its containers itself, and cannot follow --{name}; {how}{instead}")

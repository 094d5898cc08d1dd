"""Reads a Dockerfile: which builder it needs, and the context that either builder gets."""

import os
import re
import shlex
from collections.abc import Collection, Iterator
from pathlib import Path

from docker.utils.build import exclude_paths

from gpumatrix.environment import variables
from gpumatrix.environment.images import archives
from gpumatrix.environment.images.recipes import Recipe, ignore_file
from gpumatrix.errors import BuildFailed
from gpumatrix.store.limits import read_text

NETWORK = ".gpumatrix/network"
IN_CONTEXT = ".gpumatrix/Dockerfile"

# The classic builder refuses some of these, and passes over others without a word.
_BUILDKIT_ONLY = (
    r"^RUN\s+--\w+",
    r"^(COPY|ADD)\s+(--(from|chown)=\S+\s+)*--(?!from=|chown=)[\w-]+",
    r"^ADD\s+(--\S+\s+)*(git@\S+|\w+://\S+\.git)(?=[#\s])",
    r"^(ADD|ARG|COPY|ENV|FROM|WORKDIR)\s[^'\n]*(?<!\\)\$\{\w+[#%/]",
)
_SYNTAX = re.compile(r"^#\s*syntax\s*=", re.IGNORECASE | re.MULTILINE)
_HEREDOC = re.compile(r"""^(?:RUN|COPY|ADD)\b.*?(?<!<)<<-?\s*["']?([\w.-]+)""", re.IGNORECASE | re.MULTILINE)
_PLATFORM = re.compile(r"\$\{?((?:BUILD|TARGET)(?:PLATFORM|OS|ARCH|VARIANT)|TARGETSTAGE)\b(?!:?-)")


def buildkit_feature(text: str, arguments: Collection[str]) -> str | None:
    """Finds something in a Dockerfile that only BuildKit can build, given the names of its build arguments."""
    if _SYNTAX.search(text):
        return "# syntax="
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#")]
    instructions = "\n".join(lines).replace("\\\n", " ")
    for pattern in _BUILDKIT_ONLY:
        if found := re.search(pattern, instructions, re.IGNORECASE | re.MULTILINE):
            return found[0]
    return _heredoc(instructions, lines) or _unset_platform(instructions, arguments)


def _heredoc(instructions: str, lines: list[str]) -> str | None:
    # Without a line that ends it, it is a shift, or quoted text.
    return next((f"<<{end}" for end in _HEREDOC.findall(instructions) if end in lines), None)


def _unset_platform(instructions: str, arguments: Collection[str]) -> str | None:
    for name in _PLATFORM.findall(instructions):
        has_default = re.search(rf"""^(ARG|ENV)\b.*\s{name}=["']?\w""", instructions, re.IGNORECASE | re.MULTILINE)
        if name not in arguments and not has_default:
            return f"${name}"
    return None


def options(recipe: Recipe) -> list[str]:
    """The options that `docker build` and `podman build` both get."""
    words = ["--network=host", f"--tag={recipe.tag}", *([f"--target={recipe.target}"] if recipe.target else [])]
    words += [f"--build-arg={name}" for name in variables.matching(os.environ, variables.PROXIES)]
    return words + [f"--build-arg={name}={value}" for name, value in recipe.arguments.items()]


def context(folder: Path, dockerfile: Path, text: str) -> Iterator[bytes]:
    """A tar stream of the folder, less what is ignored, plus the Dockerfile at IN_CONTEXT."""
    ours = archives.from_bytes({IN_CONTEXT: text.encode(), **_network_files(text)})
    try:
        names = sorted(exclude_paths(str(folder), _ignored(ignore_file(dockerfile, folder))))
        yield from archives.stream(ours, archives.from_folder(folder, names))
    except OSError as error:  # the HTTP client would take it for a lost daemon
        raise BuildFailed(
            f"cannot read {error.filename} of the build context: {error.strerror}; list it in .dockerignore"
        ) from None


def _ignored(file: Path) -> list[str]:
    lines = read_text(file).splitlines() if file.exists() else []
    return [line.strip() for line in lines if line.strip() and not line.startswith("#")]


def _network_files(text: str) -> dict[str, bytes]:
    """The host's network settings, for a throw-away stage that downloads.

    It has `COPY .gpumatrix/network /network`, then runs `. /network/env.sh`.
    """
    if NETWORK not in text:
        return {}
    bundle = variables.ca_bundle()
    settings = variables.download_settings(bundle and "/network/ca.pem")
    script = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in settings.items() if name != "HF_HOME")
    return {f"{NETWORK}/env.sh": script.encode(), f"{NETWORK}/ca.pem": Path(bundle).read_bytes() if bundle else b""}

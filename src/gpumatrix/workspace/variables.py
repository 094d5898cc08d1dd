"""Which of the caller's variables reach a launch."""

import os
from collections.abc import Mapping, Sequence

from gpumatrix.environment.variables import matching
from gpumatrix.frameworks import FRAMEWORKS
from gpumatrix.manifest.tables import Manifest
from gpumatrix.supervisor.launchers import LAUNCHERS

# They drop or reorder tests without a word, so they reach a rank only from the manifest or --env.
TEST_SELECTORS = tuple(glob for framework in FRAMEWORKS.values() for glob in framework.selectors)
# We or the launcher set these for each launch.
OURS = (
    *("CUDA_VISIBLE_DEVICES", "GPUMATRIX_*", "TMPDIR", "PATH", "HOME"),
    *(glob for launcher in LAUNCHERS.values() for glob in launcher.job_variables),
)


def transport_variables(manifest: Manifest) -> set[str]:
    return {name for transport in manifest.transports.values() for name in transport.env}


def passed_variables(
    manifest: Manifest, env: Mapping[str, str] | None = None, globs: Sequence[str] | None = None
) -> dict[str, str]:
    """By `globs`, or else by the project's pass-env. A variable that selects a transport is never the caller's."""
    never = (*TEST_SELECTORS, *OURS, *transport_variables(manifest))
    wanted = manifest.project.pass_env if globs is None else globs
    return matching(os.environ if env is None else env, wanted, without=never)


def seed_variables(seed: int) -> dict[str, str]:
    """One seed for all ranks, or they would collect and shuffle their tests differently."""
    # Those of every framework, since a command may start any.
    of_frameworks = [name for framework in FRAMEWORKS.values() for name in framework.seed_variables]
    return dict.fromkeys(["GPUMATRIX_SEED", "PYTHONHASHSEED", *of_frameworks], str(seed))

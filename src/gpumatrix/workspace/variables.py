"""Which of the caller's variables reach a launch, and which variables hold secrets."""

import os
from collections.abc import Mapping, Sequence

from gpumatrix.environment.variables import download_settings, matching
from gpumatrix.frameworks import FRAMEWORKS
from gpumatrix.manifest.tables import Manifest
from gpumatrix.matrix import Session
from gpumatrix.matrix.project import Project
from gpumatrix.plan.options import Options
from gpumatrix.results.scrubbing.secrets import Secrets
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
    """Chooses variables by `globs`, or else by the project's pass-env, but never one that selects a transport."""
    never = (*TEST_SELECTORS, *OURS, *transport_variables(manifest))
    wanted = manifest.project.pass_env if globs is None else globs
    return matching(os.environ if env is None else env, wanted, without=never)


def seed_variables(seed: int) -> dict[str, str]:
    """Gives all ranks one seed, or they would collect and shuffle their tests differently."""
    # Those of every framework, since a command may start any.
    of_frameworks = [name for framework in FRAMEWORKS.values() for name in framework.seed_variables]
    return dict.fromkeys(["GPUMATRIX_SEED", "PYTHONHASHSEED", *of_frameworks], str(seed))


def find_secrets(project: Project, sessions: Sequence[Session], options: Options) -> Secrets:
    """Collects the values to hide in results, from the caller's variables and from all that the run declares."""
    manifest = project.manifest
    declared = [launch.env for session in sessions for launch in session.launches]
    declared += [step.env for step in manifest.prepare.values()]
    declared += [manifest.build.env, download_settings(None), *(session.image.build_args for session in sessions)]
    wrappers = [options.wrapper or (), *(launch.wrapper for session in sessions for launch in session.launches)]
    declared += [dict(word.split("=", 1) for word in words if "=" in word) for words in wrappers if words]
    passed = passed_variables(manifest, options.passed_env)
    return Secrets(os.environ, options.env, *declared, passed=passed, recorded=manifest.project.record_env)

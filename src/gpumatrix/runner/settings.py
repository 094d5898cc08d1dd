"""Puts the options of a run into its record, so that `repro` can give them again."""

from gpumatrix.manifest.schema import AUTO
from gpumatrix.matrix.project import Project
from gpumatrix.plan import Options
from gpumatrix.results import Settings
from gpumatrix.results.scrubbing.secrets import Secrets
from gpumatrix.workspace.variables import passed_variables


def recorded_settings(project: Project, options: Options, secrets: Secrets) -> Settings:
    return Settings(
        seed=options.seed,
        env=secrets.hide_env(options.env),
        passed_env=secrets.hide_env(passed_variables(project.manifest, options.passed_env)),
        filter=options.filter,
        timeout_scale=options.timeout_scale,
        image=options.image,
        models=str(project.models) if project.models else None,
        test_timeout=None if options.test_timeout == AUTO else options.test_timeout,
        auto_timeout=options.test_timeout == AUTO or None,
        retries=options.retries,
        fail_flaky=options.fail_flaky or None,
        resume=None if options.resume else False,
        sanitize=options.sanitize,
        wrapper=None if options.wrapper is None else list(options.wrapper),
        checkout=project.options.as_json() or None,
        package=project.package,
    )

"""Turns a record and the command line into the project, the session and the options of a run."""

import os
import shutil
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from gpumatrix.environment.wanted import asked_by
from gpumatrix.errors import UsageError, listed, suggest
from gpumatrix.manifest import FILE_NAME
from gpumatrix.manifest.tables import Manifest
from gpumatrix.matrix import Launch, Selection, Session, expand, select, session_at
from gpumatrix.plan.options import Options
from gpumatrix.projects import CheckoutOptions, Project, ProjectChoice, load_project
from gpumatrix.reports.terminal import Terminal
from gpumatrix.repro.checkout import RestoredSource, restored
from gpumatrix.repro.consent import Consent, recorded_models, without_hidden
from gpumatrix.repro.targets import Target
from gpumatrix.results import LaunchResult, Record, Source
from gpumatrix.runner.settings import recorded_options
from gpumatrix.runtime import DEFAULT_ENGINE, ENGINES
from gpumatrix.store.credentials import has_secret_name
from gpumatrix.store.git import repository_of
from gpumatrix.store.paths import bundled
from gpumatrix.store.pins import Pins
from gpumatrix.supervisor.scrubber import HIDDEN
from gpumatrix.workspace.variables import passed_variables


def find_source(
    source: Source, arguments: Namespace, consent: Consent, terminal: Terminal, cleanup: ExitStack
) -> RestoredSource:
    """Finds the code to run: in the working tree, or in a restored copy."""
    if source.kind == "bundled":
        terminal.say_once("source: the reference project of this gpumatrix")
        return RestoredSource(bundled(), [])
    start = Path(arguments.source or arguments.folder or ".").expanduser().resolve()
    if not start.is_dir():
        raise UsageError(f"{str(start)!r} is not a folder; name a clone of the project with -C or --source")
    repository = repository_of(start)
    if arguments.here:
        folder = _in_working_tree(source, start, repository)
        terminal.say_once(f"source: the working tree, {folder}")
        return RestoredSource(folder, [])
    if not source.commit:
        raise UsageError(
            "the record names no commit, as its project was not in git; use --here in the project's folder"
        )
    if not repository:
        option = "--source" if source.kind == "checkout" else "-C"
        raise UsageError(f"{start} is not in a git repository; run this in a clone of the project, or give {option}")
    copy, missing = cleanup.enter_context(restored(repository, source, consent, terminal))
    terminal.say_once(f"source: commit {source.commit[:12]}{' and the diff' if source.diff else ''}, in {copy}")
    if missing:
        why = "untracked, private, too large, or in a submodule"
        terminal.say_once(f"the record omits the changes to {some_of(missing)} ({why}), and they are not here")
    return RestoredSource(_in_copy(source, source.commit, copy), missing)


def some_of(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:10])) + (", ..." if len(names) > 10 else "")


def _in_working_tree(source: Source, start: Path, repository: Path | None) -> Path:
    recorded = repository / source.subfolder if repository else start
    is_there = source.kind == "checkout" or os.path.exists(recorded / FILE_NAME)
    return recorded if is_there else start


def _in_copy(source: Source, commit: str, copy: Path) -> Path:
    folder = Path(os.path.realpath(copy / source.subfolder))
    if not (folder.is_relative_to(copy) and os.path.isdir(folder)):
        raise UsageError(f"commit {commit[:12]} has no folder {source.subfolder!r}; use --here in the project")
    return folder


def project_in(folder: Path, target: Target, arguments: Namespace) -> Project:
    record, settings = target.record, target.record.settings
    models = arguments.models or recorded_models(record)
    checkout = folder if record.source.kind == "checkout" else None
    image = arguments.image or settings.image
    options = CheckoutOptions.from_arguments(arguments).for_repro(settings.checkout or {}, settings.package)
    # The record's waivers include those that came from --waivers.
    return load_project(folder, checkout, models, image, arguments.waivers, options, target.waivers)


def session_in(project: Project, target: Target, sm: str | None) -> Session:
    """Finds the recorded session. Only names are taken from the record, and only where the manifest has them."""
    manifest, record = project.manifest, target.record
    sessions = {each.name: each for each in expand(manifest)}
    if not (session := sessions.get(record.session)):
        raise UsageError(f"{manifest.origin} has no session {record.session!r}; {suggest(record.session, sessions)}")
    if sm and session.sm:  # any SM will do, also one that the suite does not list
        session = session_at(manifest, session.suite, session.axes | {"sm": sm})
    recorded, declared = {each.name: each for each in target.launches}, [each.name for each in session.launches]
    for name in recorded:
        if name not in declared and not session.unavailable:  # which `select` will say
            raise UsageError(f"{manifest.origin}: {session.name} has no launch {name!r}; {suggest(name, declared)}")
    (chosen,) = select([session], Selection([session.name], only=list(recorded), filter=record.settings.filter))
    is_shown = any(each.has_evidence for each in record.launches if each.name not in recorded)
    launches = (_as_recorded(each, recorded[each.name]) for each in chosen.launches)
    return replace(chosen, launches=tuple(each.narrowed(is_evidence_elsewhere=is_shown) for each in launches))


def _as_recorded(launch: Launch, recorded: LaunchResult) -> Launch:
    """Gives a launch the seed of the repeat that failed, and after --failed the tests that it had then."""
    # A failure that passed a retry would look as if it had not come back.
    launch = replace(launch, retries=0).narrowed(seeds=(recorded.seed,) if recorded.seed else ())
    tests = tuple(case.name for case in recorded.cases if case.ranks or case.outcome == "unfinished")
    if not (recorded.partial and tests and launch.framework.streams):
        return launch
    met = () if recorded.cause == "nothing-ran" else launch.must_pass
    return launch.narrowed(tests=tests, met_before=met)


def options_for(project: Project, target: Target, arguments: Namespace) -> Options:
    """Returns the recorded options, except for what the command line sets."""
    record, settings = target.record, target.record.settings
    image = arguments.image or settings.image
    cluster = None if arguments.shell else arguments.cluster
    own_secrets = {name: os.environ[name] for name in settings.passed_env if name in os.environ}
    recorded = recorded_options(settings)
    return replace(
        recorded,
        runtime=_runtime(record, arguments),
        device=arguments.device or ("gpu" if record.device == "gpu" else "cpu"),
        toolchain="pinned" if record.toolchain == "pinned" and arguments.toolchain == "auto" else arguments.toolchain,
        env=without_hidden(settings.env) | dict(arguments.env),
        passed_env=own_secrets | without_hidden(settings.passed_env),
        timeout_scale=arguments.timeout_scale or recorded.timeout_scale,
        build_only=target.build_only and not arguments.shell,
        image=image,
        project_arguments=_choice(project, record, image).arguments(),
        wrapper=_wrapper(recorded, arguments),
        sanitize=arguments.sanitize or recorded.sanitize,
        follow=arguments.follow,
        retries=None,  # a failure that passed a retry would look as if it had not come back
        any_gpu=_asks_for_gpu_models(project.manifest, record),
        pins=_recorded_pins(record),
        cluster=cluster,
        slurm_args=tuple(arguments.slurm_args) if cluster else (),
    )


def _recorded_pins(record: Record) -> Pins | None:
    if record.versions and (misshapen := record.versions.misshapen()):
        raise UsageError(f"the record's {misshapen[0]!r:.100} is no package with a version; gpumatrix did not write it")
    return record.versions


def _asks_for_gpu_models(manifest: Manifest, record: Record) -> bool:
    """Tells whether --any-gpu has an effect. A failure is worth trying on the GPUs that are here."""
    suite = manifest.suites.get(record.suite)
    return bool(suite and any(launch.gpu_model for launch in suite.launches))


def _wrapper(recorded: Options, arguments: Namespace) -> tuple[str, ...] | None:
    if arguments.wrapper is not None:
        return tuple(arguments.wrapper)
    if any(HIDDEN in word for word in recorded.wrapper or ()):
        raise UsageError("the recorded --wrapper held a secret, which is not in the record; give yours with --wrapper")
    return recorded.wrapper


def _runtime(record: Record, arguments: Namespace) -> str | None:
    """Returns the runtime to use, or None to leave the choice to the run."""
    if arguments.runtime:
        return str(arguments.runtime)
    if record.runtime in ENGINES.keys() - {DEFAULT_ENGINE} and shutil.which(record.runtime):
        return record.runtime
    return "host" if record.runtime == "host" and not arguments.image else None


def _choice(project: Project, record: Record, image: str | None) -> ProjectChoice:
    if record.source.kind == "checkout":
        options = CheckoutOptions.from_json(project.recorded_options)
        return ProjectChoice(source=project.source, models=project.models, image=image, options=options)
    return ProjectChoice(folder=project.source, models=project.models, image=image)


def unset_variables(record: Record, arguments: Namespace) -> list[str]:
    """Names the variables that the recorded run got by pass-env, whose values are neither recorded nor given."""
    unset = _withheld(record) - os.environ.keys() - dict(arguments.env).keys()
    return sorted(name for name in unset if not has_secret_name(name))


def _withheld(record: Record) -> set[str]:
    return {name for name, value in record.settings.passed_env.items() if HIDDEN in value}


def departures(project: Project, session: Session, target: Target, options: Options) -> Iterator[str]:
    """Yields a note wherever the launches will not get what they got then, or get more than the manifest says."""
    record = target.record
    yield from _variable_departures(project, record, options)
    for each in () if options.cluster else target.launches:
        if each.nodes:
            yield f"{each.name} ran on {listed(dict.fromkeys(each.nodes))} of a cluster, and is repeated on one host"
    if record.settings.models and not project.models:
        yield f"the recorded models folder {record.settings.models!r} is not here; --models names yours"
    if record.settings.package != project.package:
        then, now = (each or "a build of the source" for each in (record.settings.package, project.package))
        yield f"the recorded run tested {then!r}, and this one tests {now!r}"
    if record.versions and record.versions.asked != asked_by(project, session).asked:
        yield "[environment] has changed since the record, so the recorded versions of its packages are not used"
    recorded = {launch.name: launch.ranks for launch in target.launches}
    for launch in session.launches:
        if launch.ranks != recorded[launch.name] and not launch.framework.has_own_parts:
            yield f"{launch.name} had {recorded[launch.name]} ranks, and the manifest now gives it {launch.ranks}"
    waivers = (each for launch in session.launches for each in (*launch.waivers, *launch.waivers_by_sm))
    for waiver in dict.fromkeys(waivers):
        yield f"waiver: {waiver.action} {waiver.test or waiver.launch!r}: {waiver.reason!r}"


def _variable_departures(project: Project, record: Record, options: Options) -> Iterator[str]:
    settings, passed = record.settings, passed_variables(project.manifest, options.passed_env)
    for name in sorted(settings.env.keys() - options.env.keys()):
        yield f"{name} is secret, so its value is not in the record; give yours with --env {name}=VALUE"
    for name in sorted(_withheld(record)):
        remedy = "yours is used" if name in passed else "set yours"
        why = "is secret" if has_secret_name(name) else "is not known to be harmless"
        yield f"{name} {why}, so its value is not in the record; {remedy}"
    for name in sorted(without_hidden(settings.passed_env).keys() - passed.keys()):
        yield f"the recorded {name} is left out, as the manifest's pass-env does not name it"
    for name, value in passed_variables(project.manifest).items():
        if name not in options.env and passed.get(name) != value:
            what = "replaced by the recorded value" if name in passed else "left out, as the recorded run had none"
            yield f"your {name} is {what}; --env {name}=VALUE overrides that"

"""Applies a run's options to a session's launches."""

from collections.abc import Sequence
from dataclasses import replace
from posixpath import basename

from gpumatrix.errors import UsageError, suggest
from gpumatrix.manifest.placeholders import FOLDERS, used
from gpumatrix.manifest.schema import AUTO
from gpumatrix.matrix import Launch, Session
from gpumatrix.matrix.sessions import AutoTimeout
from gpumatrix.plan.options import NO_SANITIZER, Options
from gpumatrix.supervisor.launchers import LAUNCHERS
from gpumatrix.supervisor.protocol import SANITIZER_SLOWDOWNS
from gpumatrix.supervisor.sanitizers import SANITIZERS


def with_options(session: Session, options: Options) -> Session:
    known = (*FOLDERS, *session.axes, "out", "ranks", "rank")
    if name := min(used(options.wrapper).difference(known), default=None):
        raise UsageError(
            f"--wrapper: unknown placeholder {{{name}}}; {suggest(name, known)} (A literal is written {{{{{name}}}}}.)"
        )
    has_gpus = any(launch.gpus for launch in session.launches)
    return replace(session, launches=tuple(_tailored(each, options, has_gpus) for each in session.launches))


def _tailored(launch: Launch, options: Options, session_has_gpus: bool) -> Launch:
    sanitize = _sanitizer(launch, options.sanitize, session_has_gpus)
    scale = options.timeout_scale * (SANITIZER_SLOWDOWNS[sanitize] if sanitize else 1)
    test_timeout = options.test_timeout or (AUTO if launch.auto_timeout else launch.test_timeout)
    return replace(
        launch,
        **options.launch_overrides(),
        sanitize=sanitize,
        timeout=launch.timeout * scale,
        test_timeout=None if test_timeout is None or test_timeout == AUTO else test_timeout * scale,
        auto_timeout=AutoTimeout(scale) if test_timeout == AUTO else None,
        resume=launch.resume and options.resume and not options.fail_fast,
        resumes_if_flaky=launch.resume and options.resume and not options.fail_flaky,
        diagnose=launch.diagnose and options.diagnose,
        warm=launch.warm and options.warm,
        nodes=1 if options.one_host else launch.nodes,
        host_memory=launch.host_memory * (launch.nodes if options.one_host else 1),
    )


def _sanitizer(launch: Launch, chosen: str | None, session_has_gpus: bool) -> str | None:
    """Chooses a launch's sanitizer. If other launches have kernels, --sanitize passes over one without a GPU."""
    if chosen == NO_SANITIZER:
        return None
    if chosen is None or (SANITIZERS[chosen].needs_gpu and session_has_gpus and not launch.gpus):
        return launch.sanitize
    return chosen


def check_launches(launches: Sequence[Launch], options: Options) -> None:
    """Refuses what would silently do nothing."""
    for launch in launches:
        _check_mpirun_args(launch)
        _check_placing(launch)
    most = max((launch.ranks if launch.has_launcher else 1 for launch in launches), default=None)
    are_known = not any(launch.framework.has_own_parts for launch in launches)
    if isinstance(options.follow, int) and are_known and most and options.follow >= most:
        raise UsageError(f"--follow {options.follow}: no chosen launch has such a rank; choose one below {most}")


def _check_placing(launch: Launch) -> None:
    """Refuses mpirun's options that move ranks, as each node's supervisor waits for its own block of them."""
    placing = {option for launcher in LAUNCHERS.values() for option in launcher.placing_options}
    for word in launch.mpirun_args if launch.nodes > 1 else ():
        if word.startswith("-") and word.lstrip("-").partition("=")[0] in placing:
            raise UsageError(f"launch {launch.name!r}: `nodes` places its ranks; remove {word} from `mpirun-args`")


def _check_mpirun_args(launch: Launch) -> None:
    """Refuses valgrind among mpirun's arguments: mpirun starts our shim, and valgrind does not follow it."""
    arguments = launch.mpirun_args
    if "valgrind" in map(basename, arguments) and "--trace-children=yes" not in arguments:
        raise UsageError(
            f"launch {launch.name!r}: valgrind in `mpirun-args` would check gpumatrix's own shim, not the program; "
            'set sanitize = "valgrind", or move it and its options to `wrapper`'
        )

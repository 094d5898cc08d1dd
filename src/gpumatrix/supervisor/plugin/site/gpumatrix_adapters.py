"""Has a Python process tell of the processes that it starts, and of its own failure.

Each way of starting ranks has one small adapter here, which is set up when its module is imported.
"""

from __future__ import annotations

import os
import sys

# Bound before a test can put mocks in their place.
from os import fsdecode, getpid
from os.path import basename
from time import sleep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from gpumatrix.supervisor.plugin.site import gpumatrix_imports as imports
    from gpumatrix.supervisor.plugin.site import gpumatrix_process as process
    from gpumatrix.supervisor.plugin.site import gpumatrix_warm_children as warm
    from gpumatrix.supervisor.plugin.site.gpumatrix_hooks import adapt_on_import, around, before_search
else:
    import gpumatrix_imports as imports
    import gpumatrix_process as process
    import gpumatrix_warm_children as warm
    from gpumatrix_hooks import adapt_on_import, around, before_search

__tracebackhide__ = True  # for pytest
_IS_RANK = "GPUMATRIX_IS_INNER_RANK"
_START_RANK = [f"{process.FOLDER}/start"] if os.environ.get("GPUMATRIX_WRAPS_INNER") else []  # inner/start_rank.py
_TORCHRUN = ("torchrun", "torch.distributed.run", "torch.distributed.launch")
_ONLY_POLLING = ("mpi4py.", "torch.", "tqdm.", "multiprocessing.")  # their threads do no work of the test's
_POOL_WORKERS = (("multiprocessing.pool", "worker"), ("concurrent.futures.process", "_process_worker"))
_children: set[int] = set()  # those that have not been waited for
_groups: dict[str, tuple[int, str, list[int]]] = {}  # by starter: its latest group's number, test and processes
_starting: list[str] = []  # the words before the rank that multiprocessing is starting
_kind: list[str] = []  # of that rank, for warm start


def install() -> None:
    may_be_warm = "GPUMATRIX_WARM" in os.environ
    if may_be_warm:
        warm.install()
        before_search.append(imports.note)
        process.after_task.append(imports.check)
        __import__("atexit").register(_check_imports_at_exit)
    adapt_on_import({**_ADAPTERS, **({"psutil._pslinux": warm.adapt_psutil} if may_be_warm else {})})
    around(os, "waitpid", _waitpid)
    around(os, "kill", _kill)
    around(os, "killpg", _kill)
    os.register_at_fork(after_in_child=_children.clear)
    if not os.environ.pop("GPUMATRIX_IS_SERVER", None):
        start()


def start() -> None:
    """Does what each process must do for itself, also one that is forked from a server of warm start."""
    imports.start()
    if os.environ.get("GPUMATRIX_RANK_PID") != str(getpid()):
        process.register(is_rank := bool(os.environ.pop(_IS_RANK, None)))
        if is_rank:
            process.report_uncaught_exceptions()
        os.register_at_fork(after_in_child=_leave_parents_crash_file)


def _check_imports_at_exit() -> None:
    if hasattr(sys, "last_value"):
        imports.note_failure()
    imports.check()


def notice_deaths() -> None:
    """Tells of the children that have ended, and leaves them to be waited for."""
    for pid in list(_children):
        try:
            ending = _ending_of(pid)
        except OSError:
            continue
        if ending:
            status = ending.si_status if ending.si_code == os.CLD_EXITED else -ending.si_status
            process.tell("child-ended", child=pid, status=status)


def _ending_of(pid: int) -> Any:
    """Gives a child that is on its way out a second to get there."""
    for _ in range(200):
        ending = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ending or not process.is_ending(pid):
            break
        sleep(0.005)
    return ending


# Any process


def _waitpid(waitpid: Callable[..., tuple[int, int]], *arguments: Any) -> tuple[int, int]:
    pid, status = waitpid(*arguments)
    if os.WIFEXITED(status) or os.WIFSIGNALED(status):
        _tell_of_end(pid, os.WEXITSTATUS(status) if os.WIFEXITED(status) else -os.WTERMSIG(status))
    return pid, status


def _tell_of_end(pid: int, status: int) -> None:
    if pid in _children:
        _children.discard(pid)
        process.tell("child-ended", child=pid, status=status, is_awaited=True)


def _kill(kill: Callable[[int, int], None], pid: int, signal: int) -> None:
    if signal and isinstance(pid, int) and pid != getpid():
        process.tell("killing", child=abs(int(pid)), has_crashed=process.has_crashed(abs(pid)))
    kill(pid, signal)


def _leave_parents_crash_file() -> None:
    process.register(is_rank=False)


def _tell_of_child(pid: int, program: str, group: tuple[str, int] | None, starter: str) -> None:
    _children.add(pid)
    phase = process.variable("PYTEST_CURRENT_TEST")
    process.tell("child", child=pid, program=program, group=group, starter=starter, phase=phase)


def _join_group(starter: str) -> tuple[str, list[int]]:
    """The key and the processes of the group to which this starter is adding one."""
    number, test, pids = _groups.get(starter, (0, "", []))
    current = process.variable("PYTEST_CURRENT_TEST", "")
    if test != current or _children.isdisjoint(pids):
        number, test, pids = _groups[starter] = number + 1, current, []
    return f"{getpid()} {starter} {number}", pids


def _adapt_threading(module: Any) -> None:
    def start(original: Callable[[Any], None], thread: Any) -> None:
        original(thread)
        owner = getattr(getattr(thread, "_target", None) or type(thread), "__module__", "")
        if not str(owner).startswith(_ONLY_POLLING):
            process.note_waker("thread", thread.native_id or 0)

    around(module.Thread, "start", start)


def _adapt_signal(module: Any) -> None:
    def set_timer(original: Callable[..., Any], *arguments: Any) -> Any:
        result = original(*arguments)
        seconds = arguments[1 if len(arguments) > 1 else 0]
        if seconds > 0 and "pytest_timeout" not in str(getattr(module.getsignal(module.SIGALRM), "__module__", "")):
            process.note_waker("alarm", process.now() + seconds)
        return result

    around(module, "alarm", set_timer)
    around(module, "setitimer", set_timer)


# subprocess, and so torchrun and all else that gives its children a RANK


def _adapt_subprocess(module: Any) -> None:
    around(module.Popen, "_execute_child", _execute_child)


def _execute_child(execute: Callable[..., None], popen: Any, *given: Any) -> None:
    argv, executable, preexec, close_fds, pass_fds, cwd, env, *rest = given
    if isinstance(argv, (str, bytes, os.PathLike)):
        words = [fsdecode(argv)]
    else:
        words = list(map(fsdecode, argv := list(argv)))
    rank = _rank_in(env)
    if rank is not None or any(name in word for word in words[:3] for name in _TORCHRUN):
        env = _with_our_path(env or os.environ)
    starter = "torchrun" if env and "TORCHELASTIC_RUN_ID" in env else "subprocess"
    group = None
    pids: list[int] = []
    if rank is not None:
        key, pids = _join_group(starter)
        group, env[_IS_RANK], is_shell = (key, rank), "1", rest[2]
        if _START_RANK and not executable and not is_shell:
            argv = [*_START_RANK, "--as", key, str(rank), *words]

    def spawn(command: list[Any], descriptors: list[int]) -> int:
        execute(popen, command, executable, preexec, close_fds, (*pass_fds, *descriptors), cwd, env, *rest)
        return int(popen.pid)

    if words and isinstance(argv, list) and not (executable or preexec or rest[2] or _START_RANK):
        popen.pid = warm.start(warm.kind_of_command(words, cwd and fsdecode(cwd)), argv, spawn)
    else:
        spawn(argv, [])
    pids.append(popen.pid)
    _tell_of_child(popen.pid, " ".join(map(basename, words[:2]))[:80], group, starter)


def _rank_in(env: Any) -> int | None:
    names = ("RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID")
    if not env or not isinstance(env, dict) or all(env.get(name) == process.variable(name) for name in names):
        return None
    return int(env["RANK"]) if str(env.get("RANK")).isdecimal() and "WORLD_SIZE" in env else None


def _with_our_path(env: Any) -> dict[str, str]:
    folders = [folder for folder in str(env.get("PYTHONPATH", "")).split(os.pathsep) if folder]
    path = os.pathsep.join(folders if process.HERE in folders else [process.HERE, *folders])
    return {**env, "PYTHONPATH": path, "GPUMATRIX_INNER": process.FOLDER}


# multiprocessing, and so torch.multiprocessing, the pools and concurrent.futures


def _adapt_multiprocessing(module: Any) -> None:
    around(module.BaseProcess, "start", _start_process)
    around(module.BaseProcess, "_bootstrap", _bootstrap)


def _start_process(start: Callable[[Any], None], child: Any) -> None:
    target = getattr(child, "_target", None)
    name = getattr(target, "__name__", type(child).__name__)
    module = str(getattr(target, "__module__", ""))
    is_helper = module.startswith(("multiprocessing.managers", "torch.utils.data"))
    is_of_pool = (module, name) in _POOL_WORKERS
    key, pids = _group_of_pool(child._args[0]) if is_of_pool else _join_group(name)
    _starting[:] = [] if is_helper or not _START_RANK else [*_START_RANK, "--as", key, str(len(pids))]
    functions = (each for each in (type(child), target, *getattr(child, "_args", ())) if callable(each))
    kind = warm.kind_of(str([getattr(each, "__module__", "") for each in functions]))
    _kind[:] = [] if is_helper else [f"pool{kind}" if is_of_pool else kind]  # see warm/starts.py
    start(child)
    _tell_of_child(child.pid, name, None if is_helper else (key, len(pids)), "multiprocessing")
    pids.append(child.pid)


def _group_of_pool(tasks: Any) -> tuple[str, list[int]]:
    """A pool may start a worker in a later test, or after all its others have ended. Its queue tells it apart."""
    key, pids = vars(tasks).setdefault("gpumatrix_group", (f"{getpid()} pool {process.now()}", []))
    return key, pids


def _adapt_spawning(module: Any) -> None:
    def spawn(original: Callable[..., int], path: Any, argv: list[Any], descriptors: Any) -> int:
        is_worker = "--multiprocessing-fork" in argv
        if is_worker and _starting:
            return original(os.fsencode(_starting[0]), [*_starting, *argv], descriptors)
        if is_worker and _kind:
            return warm.start(
                _kind[0], argv, lambda words, more: original(os.fsencode(words[0]), words, [*descriptors, *more])
            )
        return original(path, argv, descriptors)

    around(module, "spawnv_passfds", spawn)


def _adapt_fork_server(module: Any) -> None:
    """Its children are the server's, so their ends come through a pipe."""

    def poll(original: Callable[..., int | None], popen: Any, *arguments: Any) -> int | None:
        status = original(popen, *arguments)
        if status is not None:
            _tell_of_end(popen.pid, status)
        return status

    around(module.Popen, "poll", poll)


def _bootstrap(bootstrap: Callable[..., int], child: Any, *arguments: Any, **options: Any) -> int:
    run = child.run

    def watched_run() -> None:
        del child.run
        try:
            run()
            imports.check()
        except SystemExit as error:  # as from a handler that has passed the exception on to the parent
            if error.code and isinstance(error.__context__, Exception):
                process.report(error.__context__)
            else:
                imports.check()
            raise
        except Exception as error:
            process.report(error)
            raise
        finally:
            imports.note_failure()  # unless they have been checked
            process.end()

    process.register(is_rank=True)
    child.run = watched_run
    return bootstrap(child, *arguments, **options)


def _adapt_pool(module: Any) -> None:
    def wrap(original: Callable[..., None], wrapper: Any, error: BaseException, *rest: Any) -> None:
        process.report_of_task(error)
        original(wrapper, error, *rest)

    for name in ("ExceptionWithTraceback", "_ExceptionWithTraceback"):
        if hasattr(module, name):
            around(getattr(module, name), "__init__", wrap)


def _adapt_queues(module: Any) -> None:
    """A pool's worker sends each result through such a queue."""

    def put(original: Callable[..., None], *arguments: Any, **options: Any) -> None:
        for hook in process.after_task:
            hook()
        original(*arguments, **options)

    around(module.SimpleQueue, "put", put)


def _adapt_mpi_pool(module: Any) -> None:
    def wrap(original: Callable[..., Any], error: BaseException, *rest: Any) -> Any:
        process.report_of_task(error)
        return original(error, *rest)

    around(module, "_wrap_exc", wrap)


def _adapt_torch_tests(module: Any) -> None:
    """The workers of MultiProcContinuousTest catch whatever their tests raise."""

    def run_test(cls: type, *arguments: Any, **options: Any) -> Any:
        try:
            return original(cls, *arguments, **options)
        except Exception as error:
            if type(error).__name__ != "SkipTest":
                process.report_of_task(error)
            raise

    owner: Any = getattr(module, "MultiProcContinuousTest", None)
    if hasattr(owner, "_run_test_given_id"):
        original = owner._run_test_given_id.__func__
        owner._run_test_given_id = classmethod(run_test)


def _adapt_elastic_launch(module: Any) -> None:
    """A worker whose function has returned lives on until all have."""

    def record(original: Callable[..., Any], *given: Any) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            result = original(*given)(*arguments)
            process.end()
            return result

        return run

    around(module, "record", record)


# Other modules


def _adapt_torch(module: Any) -> None:
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    spec: Any = PathFinder.find_spec("gpumatrix_collectives", [process.HERE])
    spec.loader.exec_module(collectives := sys.modules.setdefault(spec.name, module_from_spec(spec)))
    collectives.install(module)


def _adapt_unittest(module: Any) -> None:
    """Has a command's unittest say that a subtest passed. Its own summary counts only the skipped ones."""

    def add(original: Callable[..., None], result: Any, test: object, subtest: object, err: object) -> None:
        if err is None:
            result.gpumatrix_has_passed_subtest = True
        original(result, test, subtest, err)

    def stop(original: Callable[[Any], None], result: Any) -> None:
        if hasattr(result, "gpumatrix_has_passed_subtest") and len(result.skipped) >= result.testsRun:
            os.write(2, b"\n[gpumatrix] some subtests passed\n")
        original(result)

    if os.environ.get("GPUMATRIX_IS_COMMAND"):
        around(module.TestResult, "addSubTest", add)
        around(module.TestResult, "stopTestRun", stop)


_ADAPTERS: dict[str, Callable[[Any], None]] = {
    "threading": _adapt_threading,
    "signal": _adapt_signal,
    "subprocess": _adapt_subprocess,
    "multiprocessing.process": _adapt_multiprocessing,
    "multiprocessing.util": _adapt_spawning,
    "multiprocessing.popen_forkserver": _adapt_fork_server,
    "multiprocessing.queues": _adapt_queues,
    "multiprocessing.pool": _adapt_pool,
    "concurrent.futures.process": _adapt_pool,
    "mpi4py.futures._core": _adapt_mpi_pool,
    "mpi4py.futures._lib": _adapt_mpi_pool,  # before mpi4py 4
    "torch.testing._internal.common_distributed": _adapt_torch_tests,
    "torch.distributed.elastic.multiprocessing.api": _adapt_elastic_launch,
    "torch.distributed.distributed_c10d": _adapt_torch,
    "unittest.result": _adapt_unittest,
}

"""Gives a server's fork the state that a fresh Python would have in the stand-in's place, and runs its program."""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import _socket
import builtins
import ctypes
import fcntl
import io
import os
import resource
import sys

from . import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any, Callable, Iterable

PR_SET_MM, PR_SET_MM_MAP, PR_SET_PTRACER = 35, 14, 0x59616D61
_libc = ctypes.CDLL(None)
_libc.sbrk.restype = ctypes.c_void_p
_kept: list[object] = []


def take_on(request: dict[str, Any], generators: Iterable[Callable[[], object]]) -> None:
    """Runs no code of the program until the supervisor and the stand-in know this process."""
    try:
        _take_state(request, generators)
    except Exception as error:
        wire.send(request["connection"], f"its state cannot be taken on ({error})")
        raise
    process: Any = sys.modules["gpumatrix_process"]
    stand_in = request["stand_in"]
    process.FOLDER, process.stand_in = os.environ["GPUMATRIX_INNER"], (os.getpid(), stand_in)
    process.ask("forked", pid=stand_in, fork=os.getpid(), keeper=request["keeper"], **request["details"])
    wire.send(request["connection"], {"pid": os.getpid(), "group": os.getpgid(0)})
    request["connection"].close()
    signal.sigwait([signal.SIGCONT])  # from the keeper
    imports: Any = sys.modules["gpumatrix_imports"]
    imports.has_long_plan = request["details"]["kind"].endswith(wire.LONG)
    sys.modules["gpumatrix_adapters"].start()
    _take_signals(request["ignored"], request["blocked"])


def _take_state(request: dict[str, Any], generators: Iterable[Callable[[], object]]) -> None:
    if request["leads_session"]:
        os.setsid()
    elif request["leads_group"]:
        os.setpgid(0, 0)
    for limit, values in request["limits"].items():
        resource.setrlimit(limit, values)
    os.umask(request["umask"])
    os.chdir(request["cwd"])  # the folder may have been made anew
    _libc.prctl(PR_SET_PTRACER, request["tracer"], 0, 0, 0)
    _take_variables(request["env"], request["stand_in"])
    _show_in_proc(request["original"])
    _draw_anew(generators)
    if hasattr(sys, "orig_argv"):
        sys.orig_argv = request["original"]
    spare = max(request["descriptors"]) + 1
    _take_descriptors({**dict(zip(request["descriptors"], request["received"])), spare: request["connection"].detach()})
    request["connection"] = _socket.socket(fileno=spare)
    for fd, stream in enumerate((sys.__stdin__, sys.__stdout__, sys.__stderr__)):
        _reopen(fd, stream)


def _take_variables(env: dict[str, str], stand_in: int) -> None:
    os.environ.clear()
    _libc.clearenv()
    os.environ.update(env)
    if env.get("GPUMATRIX_RANK_PID") == str(stand_in):
        os.environ["GPUMATRIX_RANK_PID"] = str(os.getpid())
    if tempfile := sys.modules["gpumatrix_imports"].hidden.get("tempfile") or sys.modules.get("tempfile"):
        vars(tempfile)["tempdir"] = None


def _show_in_proc(argv: list[str]) -> None:
    """Has /proc, and so ps, show this process's own command and variables. Not every kernel allows it."""
    command = b"".join(os.fsencode(word) + b"\0" for word in argv)
    text = command + b"".join(b"%s=%s\0" % each for each in os.environb.items())
    _kept.append(buffer := ctypes.create_string_buffer(text))
    with open("/proc/self/stat", "rb") as file:
        stat = [0] * 4 + [*map(int, file.read().rpartition(b")")[2].split()[1:])]  # numbered as in `man proc`
    start = ctypes.addressof(buffer)
    places = [stat[26], stat[27], stat[45], stat[46], stat[47], _libc.sbrk(0), stat[28]]
    places += [start, start + len(command), start + len(command), start + len(text)]
    no_vector_and_no_file = [0, 0xFFFFFFFF << 32]
    layout = (ctypes.c_uint64 * 13)(*places, *no_vector_and_no_file)
    _libc.prctl(PR_SET_MM, PR_SET_MM_MAP, layout, ctypes.sizeof(layout), 0)


def _take_descriptors(sources: dict[int, int]) -> None:
    """Leaves just these open, each at its number."""
    above = max(*sources, *sources.values()) + 1
    moved = {number: fcntl.fcntl(fd, fcntl.F_DUPFD, above) for number, fd in sources.items()}
    for fd in set(map(int, os.listdir("/proc/self/fd"))).difference(moved.values()):
        os.closerange(fd, fd + 1)
    for number, fd in moved.items():
        os.dup2(fd, number)
        os.close(fd)


def _reopen(fd: int, stream: Any) -> None:
    """The stream stays the same object, since libraries hold on to it."""
    raw, is_unbuffered = io.FileIO(fd, "wb" if fd else "rb", closefd=False), stream.write_through
    raw.name = stream.name
    buffer = raw if isinstance(stream.buffer, io.FileIO) else type(stream.buffer)(raw)
    _kept.append(stream.buffer)
    is_by_line = not is_unbuffered and (raw.isatty() or (fd == 2 and sys.version_info >= (3, 9)))
    stream.__init__(buffer, stream.encoding, stream.errors, "\n", is_by_line, is_unbuffered)


def _draw_anew(generators: Iterable[Callable[[], object]]) -> None:
    for reseed in generators:
        reseed()
    # Objects are hashed by address. With one heap, sets of them would have the same order on every rank.
    _kept.append([[bytes(size) for _ in range(count % 64)] for size, count in zip(range(2, 480, 16), os.urandom(30))])
    _kept.append([[object(), [], set(), (count, None)] for count in range(os.urandom(1)[0])])


def _take_signals(ignored: list[int], blocked: list[int]) -> None:
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:  # Python ignores those two
        if number in ignored:
            signal.signal(number, signal.SIG_IGN)
        elif signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _pass_over_errors_of_libraries() -> None:
    """At its end, a fork clears the server's modules in another order than a fresh Python, which some do not expect."""
    hook, is_finalizing = sys.unraisablehook, sys.is_finalizing

    def unless_of_a_library(error: Any) -> None:
        trace = error.exc_traceback
        if not (is_finalizing() and trace and "-packages/" in trace.tb_frame.f_code.co_filename):
            hook(error)

    sys.unraisablehook = unless_of_a_library


def run(words: list[str]) -> None:
    """Carries out what follows the options on Python's command line."""
    main = vars(sys.modules["__main__"])
    main.clear()
    main.update(dict.fromkeys(["__doc__", "__package__", "__spec__"]), __name__="__main__", __builtins__=builtins)
    main.update(__loader__=sys.modules["_frozen_importlib"].BuiltinImporter, __annotations__={})
    try:
        if words[0] == "-m":
            _start_at(os.getcwd(), ["-m", *words[2:]])
            __import__("runpy")._run_module_as_main(words[1])
        else:
            exec(_code_of(words, main), main)
    except (SystemExit, KeyboardInterrupt):
        raise
    except BaseException as error:
        while error.__traceback__ and error.__traceback__.tb_frame.f_globals is globals():
            error.__traceback__ = error.__traceback__.tb_next
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)
    finally:
        _pass_over_errors_of_libraries()


def _code_of(words: list[str], main: dict[str, Any]) -> CodeType:
    if words[0] == "-c":
        _start_at("", ["-c", *words[2:]])
        return compile(words[1], "<string>", "exec", dont_inherit=True)
    _start_at(os.path.dirname(os.path.realpath(words[0])), words)
    path = os.path.join(os.getcwd(), words[0]) if sys.version_info >= (3, 9) else words[0]
    loader = sys.modules["_frozen_importlib_external"].SourceFileLoader("__main__", path)
    main.update(__file__=path, __cached__=None, __loader__=loader)
    return compile(loader.get_data(path), path, "exec", dont_inherit=True)


def _start_at(folder: str, argv: list[str]) -> None:
    sys.argv[:] = argv
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, folder)

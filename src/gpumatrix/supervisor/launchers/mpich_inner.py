"""Gives a job that a test starts with Hydra an exit status that tells the truth.

Hydra often exits with 0 when a rank has left without MPI_Finalize, or has called MPI_Abort with 0, although it has
killed the others. So each rank's line to Hydra (PMI) leads through a relay, which leaves a mark of such an end.

Run as a script, as `mpiexec SCRATCH SHARED HYDRA ARGUMENTS`. Other hosts leave their marks in the folder SHARED.
That starts each rank as `rank HOST MARK SHARED_MARK CLEANS_UP PROGRAM ARGUMENTS`.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import _socket
import os
import select
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

PR_SET_PDEATHSIG = 1
PASSED_ON = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
# Hydra's options, without their dashes. With any other, such as a singleton's, the job is started as it is.
_FLAGS = (
    "envall envnone genvall genvnone l prepend-rank print-all-exitcodes profile report-bindings v verbose debug "
    "enable-x disable-x enable-auto-cleanup disable-auto-cleanup enable-hostname-propagation "
    "disable-hostname-propagation pmi-port skip-launch-node hybrid-hosts"
)
_WITH_VALUE = (
    "n np ppn wdir envlist genvlist bind-to binding map-by membind topolib demux iface launcher bootstrap rmk usize "
    "localhost nameserver order-nodes output-from prepend-pattern outfile outfile-pattern errfile errfile-pattern "
    "g gpus-per-proc gpu-subdevs-per-proc memory-alloc-kinds rankmap launcher-exec bootstrap-exec configfile "
    "host hosts hostlist f hostfile machinefile machine machines machinelist"
)
# A config file cannot quote a space, so the relay's command comes in a variable.
_RELAY_VARIABLE = "GPUMATRIX_RELAY"
_RELAY = ["/bin/sh", "-c", f'eval${{IFS}}"${_RELAY_VARIABLE}"', "sh"]
_UNFINALIZED = "exited without MPI_Finalize"
RANK_CHECK_SECONDS = 0.1  # between two looks at whether a rank is gone


def with_relays(arguments: list[str], config_copy: str) -> list[str]:
    """Hydra's arguments, with the relay before each program. A config file is replaced by a copy that has them too."""
    words: list[str] = []
    rest = list(arguments)
    while rest:
        if rest[0].startswith("-"):
            name, value, length = _option_at(rest)
            if not length:
                return arguments
            if name == "configfile" and config_copy and os.path.isfile(value):
                _copy_config(value, config_copy)
                rest[:length], length = ["-configfile", config_copy], 2
        else:
            words += _RELAY if rest[0] != ":" else []
            length = rest.index(":") + 1 if ":" in rest else len(rest)
        words, rest = words + rest[:length], rest[length:]
    return words


def _option_at(words: list[str]) -> tuple[str, str, int | None]:
    """The first option's name and value, and how many words it takes."""
    name, has_value, value = words[0].lstrip("-").partition("=")
    name = name.lower()
    value, length = (value, 1) if has_value else ("".join(words[1:2]), 2)
    if name in _FLAGS.split():
        return name, "", 1
    if name in ("env", "genv"):
        return name, value, length if "=" in value else length + 1
    return name, value, length if name in _WITH_VALUE.split() else None


def _copy_config(original: str, copy: str) -> None:
    """Hydra reads the end of a line as a colon, unless a backslash comes before it."""
    words: list[str] = []
    with open(original, errors="surrogateescape") as file:
        for line in filter(None, map(str.split, file)):
            if not line[0].startswith("#"):
                words += line[:-1] if line[-1] == "\\" else line if line[-1] == ":" else [*line, ":"]
    with open(copy, "w", errors="surrogateescape") as file:
        file.write(f"{' '.join(with_relays(words, ''))} ".replace(" : ", "\n"))


def _relay_script(host: str, own_mark: str, shared_mark: str, cleans_up: str) -> str:
    """On a host that lacks our files, no rank could leave a mark, so none starts."""
    python, script, *rest = map(_quoted, (sys.executable, __file__, host, own_mark, shared_mark, cleans_up))
    shared = _quoted(os.path.dirname(shared_mark))
    relay = f'exec {python} -I -S {script} rank {" ".join(rest)} "$@"'
    lacking = (
        f'"gpumatrix: $(uname -n) must share these with this host, or Hydra could hide a failure:" {python} {script}'
    )
    return f"[ -x {python} ] && [ -f {script} ] && [ -d {shared} ] && {relay}; echo {lacking} {shared} >&2; exit 1"


def _quoted(word: str) -> str:
    return "'" + word.replace("'", "'\\''") + "'"


def run_hydra(scratch: str, shared: str, hydra: str, *arguments: str) -> int:
    import ctypes

    token = os.urandom(8).hex()
    marks = [f"{folder}/ended-{token}" for folder in (scratch, shared)]
    command = [hydra, *with_relays(list(arguments), f"{scratch}/config-{token}")]
    if command[1:] != list(arguments):
        cleans_up = "" if any(word.endswith("-disable-auto-cleanup") for word in arguments) else "yes"
        script = _relay_script(os.uname().nodename, marks[0], marks[1], cleans_up)
        command[1:1] = ["-genv", f"{_RELAY_VARIABLE}={script}"]
    os.environ["GPUMATRIX_HAS_STAND_IN"] = "1"  # for preload/hooks.c
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD, *PASSED_ON})
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (child := os.fork()):
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _become(command)
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if (number := signal.sigwaitinfo({signal.SIGCHLD, *PASSED_ON}).si_signo) != signal.SIGCHLD:
            os.kill(child, number)
    faults = [
        _take_mark(path) for path in sorted((path for mark in marks for path in _marks_like(mark)), key=_is_of_one_rank)
    ]
    if os.WIFSIGNALED(ended[1]):
        return 128 + os.WTERMSIG(ended[1])
    if ended[1] == 0 and faults:
        os.write(2, f"gpumatrix: mpiexec gave the status 0, but its {faults[0]}\n".encode())
        return 1
    return os.WEXITSTATUS(ended[1])


def run_rank(host: str, own_mark: str, shared_mark: str, cleans_up: str, *command: str) -> int:
    """The rank keeps this process, so that Hydra sees its own pid and status. The relay is no child of it."""
    mark, rank, proxy = own_mark if os.uname().nodename == host else shared_mark, os.getpid(), os.getppid()

    def relay(line: int, hydra: int) -> None:
        has_left = _relay(line, hydra, mark)
        os.close(hydra)
        if has_left and cleans_up:
            _end_the_others(rank, proxy)

    os.environ.pop(_RELAY_VARIABLE, None)
    if "PMI_FD" in os.environ:
        number = int(os.environ["PMI_FD"])
        ours, theirs = _socket.socketpair()
        _detach(lambda: relay(ours.fileno(), number), {ours.fileno(), number})
        os.dup2(theirs.fileno(), number)
    elif "PMI_PORT" in os.environ:
        server = _socket.socket()
        server.bind(("127.0.0.1", 0))
        server.listen()
        _detach(lambda: _relay_port(server, rank, relay), {server.fileno()})
        os.environ["PMI_PORT"] = f"127.0.0.1:{server.getsockname()[1]}"
    follower = f"{os.path.dirname(own_mark)}/inner/start"  # see inner/registry.py
    return _become([follower, *command] if os.path.exists(follower) else list(command))


def _detach(work: Callable[[], None], kept: set[int]) -> None:
    """Does the work in an orphan that has only those descriptors, since Hydra would wait for its pipes."""
    if not (child := os.fork()):
        try:
            if not os.fork():
                for fd in {*map(int, os.listdir("/proc/self/fd"))} - kept:
                    os.closerange(fd, fd + 1)
                signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
                work()
        finally:
            os._exit(0)
    os.waitpid(child, 0)


def _relay_port(server: _socket.socket, rank: int, relay: Callable[[int, int], None]) -> None:
    """With -pmi-port, each program of a rank connects by itself."""
    import socket

    host, _, port = os.environ["PMI_PORT"].rpartition(":")
    with socket.socket(fileno=server.detach()) as listener:
        while os.path.exists(f"/proc/{rank}"):
            if select.select([listener], [], [], RANK_CHECK_SECONDS)[0]:
                with listener.accept()[0] as line, socket.create_connection((host, int(port))) as hydra:
                    for each in (line, hydra):
                        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    relay(line.fileno(), hydra.detach())


def _end_the_others(rank: int, proxy: int) -> None:
    """Hydra does that when a rank's line closes, unless it has learnt of the rank's exit first, as a relay lets it."""
    while os.path.exists(f"/proc/{rank}"):
        select.select([], [], [], RANK_CHECK_SECONDS)
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/stat", "rb") as file:
                if int(file.read().rpartition(b")")[2].split()[1]) == proxy:
                    os.killpg(int(pid), signal.SIGKILL)  # each rank leads a group
        except (OSError, IndexError):
            continue


def _relay(line: int, hydra: int, mark: str) -> bool:
    """Says whether the rank has left without MPI_Finalize."""
    # Hydra may be gone before the relay hears of the rank's end, so each rank also has a mark until it finalizes.
    until_finalized, is_in_job = f"{mark}+{os.urandom(8).hex()}", False
    while True:
        if line not in select.select([line, hydra], [], [])[0]:
            if not (answer := _read(hydra)):
                return False
            _write(line, answer)
            continue
        message = _read(line)
        if b"cmd=abort" in message[:20]:
            _leave_mark(mark, "called MPI_Abort")
        elif is_in_job and not message:
            _leave_mark(mark, _UNFINALIZED)
        if not message:
            return is_in_job
        was_in_job, is_in_job = is_in_job, b"cmd=finalize" not in message[:20]
        if is_in_job and not was_in_job:
            _leave_mark(until_finalized, _UNFINALIZED)
        elif not is_in_job:
            _take_mark(until_finalized)
        _write(hydra, message)


def _read(fd: int) -> bytes:
    try:
        return os.read(fd, 1 << 16)
    except ConnectionError:
        return b""


def _write(fd: int, data: bytes) -> None:
    try:
        while data:
            data = data[os.write(fd, data) :]
    except ConnectionError:  # the next read shows it
        return


def _leave_mark(mark: str, what: str) -> None:
    """The first counts."""
    rank = os.environ.get("PMI_RANK") or os.environ.get("PMI_ID")
    try:
        os.symlink(f"rank {rank} {what}", mark)
    except OSError:
        return


def _marks_like(mark: str) -> list[str]:
    folder, start = os.path.split(mark)
    names = os.listdir(folder) if os.access(folder, os.R_OK) else []
    return [f"{folder}/{name}" for name in names if name.startswith(start)]


def _is_of_one_rank(mark: str) -> bool:
    """Such a mark also stays when a rank is killed for another's fault."""
    return "+" in os.path.basename(mark)


def _take_mark(mark: str) -> str:
    try:
        text = os.readlink(mark)
        os.unlink(mark)
    except OSError:
        return ""
    return text


def _become(command: list[str]) -> int:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        os.write(2, os.fsencode(f"gpumatrix: cannot start {command[0]}: {error.strerror}\n"))
    os._exit(127)


if __name__ == "__main__":
    os._exit(run_hydra(*sys.argv[2:]) if sys.argv[1] == "mpiexec" else run_rank(*sys.argv[2:]))

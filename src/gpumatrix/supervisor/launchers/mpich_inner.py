"""Gives a job that a test starts with Hydra an exit status that tells the truth.

Hydra often exits with 0 when a rank has left without MPI_Finalize, or has called MPI_Abort with 0, although it has
killed the others. So each rank's line to Hydra (PMI) leads through a relay, which leaves a mark of such an end.

Run as a script, as `mpiexec FOLDER HYDRA ARGUMENTS`. That starts each rank as `rank MARK PROGRAM ARGUMENTS`.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import _socket
import os
import select
import sys

PR_SET_PDEATHSIG = 1
PASSED_ON = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
# Hydra's options, without their dashes. With any other, such as one for other hosts, the job is started as it is.
_FLAGS = (
    "envall envnone genvall genvnone l prepend-rank print-all-exitcodes profile report-bindings v verbose "
    "enable-x disable-x enable-auto-cleanup disable-auto-cleanup enable-hostname-propagation "
    "disable-hostname-propagation"
)
_WITH_VALUE = (
    "n np ppn wdir envlist genvlist bind-to binding map-by membind topolib demux iface launcher bootstrap rmk usize "
    "localhost nameserver order-nodes output-from prepend-pattern outfile outfile-pattern errfile errfile-pattern "
    "gpus-per-proc gpu-subdevs-per-proc memory-alloc-kinds rankmap"
)
_HOSTS = ("host", "hosts", "hostlist")
_HOST_FILES = ("f", "hostfile", "machinefile")


def with_relays(arguments: list[str], relay: list[str]) -> list[str]:
    """Hydra's arguments, with those words before each program."""
    words: list[str] = []
    rest = list(arguments)
    while rest:
        if rest[0].startswith("-"):
            length = _length_of_option(rest)
            if not length:
                return arguments
        else:
            words += relay
            length = rest.index(":") + 1 if ":" in rest else len(rest)
        words, rest = words + rest[:length], rest[length:]
    return words


def _length_of_option(words: list[str]) -> int | None:
    name, has_value, value = words[0].lstrip("-").partition("=")
    value, length = (value, 1) if has_value else ("".join(words[1:2]), 2)
    if name in _FLAGS.split():
        return 1
    if name in ("env", "genv"):
        return length if "=" in value else length + 1
    if name in _HOSTS:
        return length if _are_this_host(value.split(",")) else None
    if name in _HOST_FILES and os.path.isfile(value):
        with open(value, errors="replace") as file:
            return (
                length if _are_this_host([word for line in file for word in line.split("#")[0].split()[:1]]) else None
            )
    return length if name in _WITH_VALUE.split() else None


def _are_this_host(hosts: list[str]) -> bool:
    return all(host.partition(":")[0] in ("localhost", "127.0.0.1", os.uname().nodename) for host in hosts)


def run_hydra(folder: str, hydra: str, *arguments: str) -> int:
    import ctypes

    mark = f"{folder}/ended-{os.urandom(8).hex()}"
    command = [hydra, *with_relays(list(arguments), [sys.executable, "-I", "-S", __file__, "rank", mark])]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD, *PASSED_ON})
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (child := os.fork()):
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _become(command)
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if (number := signal.sigwaitinfo({signal.SIGCHLD, *PASSED_ON}).si_signo) != signal.SIGCHLD:
            os.kill(child, number)
    if os.WIFSIGNALED(ended[1]):
        return 128 + os.WTERMSIG(ended[1])
    if ended[1] == 0 and os.path.islink(mark):
        os.write(2, f"gpumatrix: mpiexec gave the status 0, but its {os.readlink(mark)}\n".encode())
        return 1
    return os.WEXITSTATUS(ended[1])


def run_rank(mark: str, *command: str) -> int:
    """The rank keeps this process, so that Hydra sees its own pid and status. The relay is no child of it."""
    if "PMI_FD" in os.environ:
        number = int(os.environ["PMI_FD"])
        ours, theirs = _socket.socketpair()
        if not (child := os.fork()):
            try:
                if not os.fork():
                    _relay(ours.fileno(), number, mark)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        os.dup2(theirs.fileno(), number)
    return _become(list(command))


def _relay(line: int, hydra: int, mark: str) -> None:
    for fd in {*map(int, os.listdir("/proc/self/fd"))} - {line, hydra}:  # Hydra would wait for its pipes
        os.closerange(fd, fd + 1)
    signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
    is_in_job = False
    while True:
        if line not in select.select([line, hydra], [], [])[0]:
            if not (answer := _read(hydra)):
                return
            _write(line, answer)
            continue
        message = _read(line)
        if b"cmd=abort" in message[:20]:
            _leave_mark(mark, "called MPI_Abort")
        elif is_in_job and not message:
            _leave_mark(mark, "exited without MPI_Finalize")
        if not message:
            return
        is_in_job = b"cmd=finalize" not in message[:20]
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
    try:
        os.symlink(f"rank {os.environ.get('PMI_RANK')} {what}", mark)
    except FileExistsError:
        return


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

"""Which processes a debugger may stop while they go on."""

import subprocess
import sys

import pytest
from harness import compile_library, wait_until

from gpumatrix.supervisor import processes
from gpumatrix.supervisor.gdb import is_safe_to_pause


@pytest.mark.parametrize(
    ("code", "waits_in", "debugger", "sturdy"),
    [
        ("time.sleep(60)", "nanosleep", "/bin/gdb", True),
        ("select.epoll().poll(60)", "poll", "/bin/gdb", False),
        ("time.sleep(60)", "nanosleep", "/bin/cuda-gdb", True),
        ("ctypes.CDLL('./libcuda.so.1'); time.sleep(60)", "nanosleep", "/bin/gdb", True),
        ("ctypes.CDLL('./libcuda.so.1'); time.sleep(60)", "nanosleep", "/bin/cuda-gdb", False),
    ],
)
def test_a_process_that_would_notice_is_left_alone(tmp_path, code, waits_in, debugger, sturdy):
    if "libcuda" in code:
        compile_library("int cuInit;", tmp_path / "libcuda.so.1")
    with subprocess.Popen([sys.executable, "-c", f"import ctypes, select, time; {code}"], cwd=tmp_path) as process:
        try:
            wait_until(lambda: waits_in in processes.read(process.pid, "wchan"))
            assert is_safe_to_pause(process.pid, debugger) == sturdy
        finally:
            process.kill()

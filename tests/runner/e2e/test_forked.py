"""pytest under a plugin that forks each test."""

# It reports a fork's death as pytest-forked does.
CONFTEST = """
    import os, pytest
    from _pytest.runner import runtestprotocol

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(item):
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        if not (child := os.fork()):
            runtestprotocol(item, log=False)
            os._exit(0)
        status = os.waitpid(child, 0)[1]
        crash = f"{item.path}:1: running the test CRASHED with signal {status & 0x7F}"
        ending = ("failed", crash, "???") if status else ("passed", None, "call")
        item.ihook.pytest_runtest_logreport(report=pytest.TestReport(item.nodeid, item.location, {}, *ending))
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True
"""
TESTS = """\
    import ctypes, os
    def test_crashes(): ctypes.string_at(0)
    def test_passes(): pass
    def test_aborts(): os.abort()
    def test_exits(): os._exit(3)
"""


def test_a_crash_in_a_fork_gets_its_signal_and_line(gpumatrix, project):
    folder = project('suites.s.launches = { name = "a", pytest = "." }', conftest_py=CONFTEST, test_a_py=TESTS)
    result = gpumatrix("-C", folder, "run", "s", "--runtime", "host")
    launch = result.launches("s")["a"]
    found = [(each["cause"], *map(each.get("finding", {}).get, ("kind", "line"))) for each in launch["failures"]]
    assert found == [("crash", "SIGSEGV", 2), ("crash", "SIGABRT", 4), ("exit", None, None)], result
    assert [case["outcome"] for case in launch["cases"]] == ["failed", "passed", "failed", "failed"]
    assert "xdist" not in result.stdout and "on chance" not in result.stdout

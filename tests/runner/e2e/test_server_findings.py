"""A sanitizer's finding in a CTest fixture's server, which comes after the test that started it has passed."""

import pytest
from harness import FIXTURES

MANIFEST = """
    build.run = "cp * {build}; cd {build}; gcc -g -fsanitize=address,undefined tool.c -o tool"
    suites.s.launches = [
      { name = "overrun", ctest = ".", env.SERVE = "./tool overrun 2>/dev/null" },
      { name = "overflow", ctest = ".", env.SERVE = "./tool overflow" },
      { name = "healthy", ctest = ".", env.SERVE = "./tool" },
    ]
"""
TESTS = """
    add_test(up sh -c "mkfifo $TMPDIR/ask $TMPDIR/answer; sh server.sh &")
    add_test(uses sh -c "echo > $TMPDIR/ask; cat $TMPDIR/answer")
    set_tests_properties(up PROPERTIES FIXTURES_SETUP server)
    set_tests_properties(uses PROPERTIES FIXTURES_REQUIRED server)
"""
SERVER = 'cat $TMPDIR/ask; eval "$SERVE"; echo > $TMPDIR/answer'


@pytest.mark.xdist_group("sanitizers")
def test_a_finding_in_a_server_fails_the_launch(gpumatrix, project):
    tool = (FIXTURES / "hidden_findings/tool.c").read_text()
    folder = project(MANIFEST, CTestTestfile_cmake=TESTS, server_sh=SERVER, tool_c=tool)
    result = gpumatrix("run", "s", "--runtime", "host", "--toolchain", "pinned", cwd=folder)
    found = {
        name: (launch["status"], [(each["finding"]["tool"], each["line"]) for each in launch["failures"]])
        for name, launch in result.launches("s").items()
    }
    expected = {"overrun": ("failed", [("ASan", 15)]), "overflow": ("failed", [("UBSan", 14)])}
    assert found == {**expected, "healthy": ("passed", [])}, result
    assert "in a server that up had left running" in result.stdout
    assert "heap-buffer-overflow" in (result.out / "s/overrun/up/servers.log").read_text()

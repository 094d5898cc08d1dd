"""`nox -l` works where only nox is installed, and does not load what only a run needs."""

import json
import subprocess
import sys

from harness import ROOT

PROGRAM = """
import json, sys, types

names = []
sys.modules["nox"] = types.SimpleNamespace(Session=None, session=lambda name, **_: lambda run: names.append(name))
from gpumatrix.nox import register

register()
print(json.dumps([names, list(sys.modules)]))
"""


def test_listing_needs_only_the_standard_library_and_the_lowest_packages():
    # Without site-packages, any other import fails.
    names, modules = json.loads(subprocess.check_output([sys.executable, "-E", "-S", "-c", PROGRAM], cwd=ROOT / "src"))
    packages = {name.split(".")[1] for name in modules if name.startswith("gpumatrix.")}
    assert "disagg-90-ucx" in names
    assert packages <= {
        *("nox", "cli", "projects", "tensorrt_llm", "matrix", "manifest"),
        *("argument_types", "frameworks", "store", "supervisor", "errors"),
    }
    assert "gpumatrix.cli.arguments" not in modules
    of_supervisor = {name.split(".")[2] for name in modules if name.startswith("gpumatrix.supervisor.")}
    assert of_supervisor <= {"events", "protocol"}

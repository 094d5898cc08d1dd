"""Runs pytest through the checkout's launcher, which makes a worker of each rank and gives rank 0 a task.

Early versions of that launcher split the task's words at spaces, lose its exit status, and never stop the workers after
a task that failed. So the task is this module: it finds pytest's arguments in a variable, leaves pytest's status in a
file, and always succeeds. The module is also a plugin of that pytest.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

MODULE = "gpumatrix_trtllm_nodes"
TASK = "GPUMATRIX_TRTLLM_TASK"
NODE_ID = "gpumatrix_node_id"


def run_rank() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launcher", required=True)
    parser.add_argument("--report", required=True, help="where pytest writes JUnit XML")
    parser.add_argument("--note", required=True, help="a line for the top of the log")
    parser.add_argument("arguments", nargs="+", help="of pytest")
    args = parser.parse_args()

    print(args.note, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        status_file = Path(folder, "status")
        task = json.dumps({"arguments": args.arguments, "report": args.report, "status": str(status_file)})
        of_launcher = status_of(["bash", args.launcher, "python3", "-m", MODULE], {**os.environ, TASK: task})
        of_pytest = int(status_file.read_text()) if status_file.exists() else 0  # only rank 0 has one
    return of_pytest or of_launcher


def run_task(arguments: list[str], report: str, status: str) -> None:
    command = [sys.executable, "-m", "pytest", "-v", "--color=no", "--capture=no", "-p", MODULE, *arguments]
    command += [f"--junitxml={report}", "-o", "junit_family=legacy", "-o", f"cache_dir={Path(status).parent}/cache"]
    code = status_of(command, dict(os.environ))
    tree = read_report(report)
    if tree:
        name_by_node_ids(tree)
        tree.write(report, encoding="utf-8")
    # The report alone makes the launch red. A waiver can excuse a failed test there, but not an exit status.
    if code == pytest.ExitCode.TESTS_FAILED and tree and has_failure(tree):
        code = 0
    Path(status).write_text(str(code))


def status_of(command: list[str], env: dict[str, str]) -> int:
    """Runs a command, and returns its status as a shell does: 128 plus the signal that has killed it."""
    status = subprocess.call(command, env=env, close_fds=False)  # MPICH hands each rank an open socket
    return status if status >= 0 else 128 - status


def read_report(report: str) -> ElementTree.ElementTree | None:
    try:
        return ElementTree.parse(report)
    except (OSError, ElementTree.ParseError):
        return None  # gpumatrix says what is wrong with it


def has_failure(tree: ElementTree.ElementTree) -> bool:
    return bool(tree.findall(".//testcase/failure") or tree.findall(".//testcase/error"))


def name_by_node_ids(tree: ElementTree.ElementTree) -> None:
    """Names the cases by node id, as lists, waives and --test do. JUnit's dotted names cannot be turned back."""
    for case in tree.iter("testcase"):
        for properties in case.findall("properties"):
            for mark in properties.findall(f"property[@name='{NODE_ID}']"):
                case.set("classname", "")
                case.set("name", mark.attrib["value"])
                properties.remove(mark)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("gpumatrix").addoption(
        "--waived", default="{}", help="JSON: the reasons to skip tests, by a regular expression for their ids"
    )


def pytest_itemcollected(item: pytest.Item) -> None:
    item.user_properties.append((NODE_ID, item.nodeid))
    for pattern, reason in json.loads(item.config.getoption("--waived")).items():
        if re.fullmatch(pattern, item.nodeid):
            item.add_marker(pytest.mark.skip(reason=reason))


if __name__ == "__main__":
    if TASK in os.environ:
        run_task(**json.loads(os.environ.pop(TASK)))
    else:
        sys.exit(run_rank())

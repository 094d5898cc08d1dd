"""pytest gets our plugin, which sends events as they are."""

from __future__ import annotations

import json
import os
import re
from typing import Mapping

from .base import Additions, Listener, Listening
from .python import PLUGIN_FOLDER, serve

_OUTCOME = r"(?:PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)"
_ABOUT_WORKERS = re.compile(r"^(\[gw\d+\] .*|\S+\.py::.*|replacing crashed worker .*)\n", re.MULTILINE)


class PytestListener(Listener):
    banners = re.compile(r"^(=+ .* =+$|(platform|cachedir:|rootdir:|configfile:|plugins:|collecting) ).*", re.MULTILINE)
    dumps_python = True
    marks = (".py::", " =====")

    def listen(self, to: Listening) -> Additions:
        settings = {
            **serve(to),
            "report": to.report,
            "ranks": to.job["ranks"],
            "alone": to.job["debugged"] is not None or to.job["checking"] is not None,
            "own_port": "MASTER_PORT" in to.job["env"],
        }
        arguments = [
            *("-p", "gpumatrix_pytest", "-o", f"cache_dir={to.scratch}/cache-{to.rank}", "-o", "junit_family=legacy"),
            f"--basetemp={to.scratch}/t{to.rank}",
        ]
        if to.job["lists"]:
            arguments.append("--collect-only")
        path = os.pathsep.join(filter(None, (to.env.get("PYTHONPATH"), PLUGIN_FOLDER)))
        return Additions(arguments, {"GPUMATRIX_PYTEST": json.dumps(settings), "PYTHONPATH": path})

    def own_output(self, log: str, test: str) -> str | None:
        """pytest prints a test's name before it, and then its outcome."""
        label = _label(test)
        _, started, rest = log.partition(label)
        if not started:
            return None
        if "\n[gw" in rest:  # the output of xdist's workers is mixed
            text = re.split(rf"\[gw\d+\] .*{_OUTCOME} .*{re.escape(label)}", rest, maxsplit=1)[0]
            return _ABOUT_WORKERS.sub("", text)
        return re.split(rf"{_OUTCOME}(?: \(.*\))?\n", rest, maxsplit=1)[0]

    def marked_test(self, mark: str, started: Mapping[str, int], otherwise: str | None) -> str | None:
        if ".py::" not in mark:  # the rule above the summary, or some other line of such signs
            return None if self.banners.match(mark) and " in " in mark else otherwise
        if otherwise and _label(otherwise) in mark:
            return otherwise
        return next((test for test in reversed(list(started)) if _label(test) in mark), otherwise)


def _label(test: str) -> str:
    """pytest prints the file's path from the working folder, so only its name is certain."""
    file, _, name = test.partition("::")
    return f"{os.path.basename(file)}::{name} "

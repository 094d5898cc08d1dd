"""unittest has no plugins, so a script of ours takes the place of the user's command, and then carries that out."""

from __future__ import annotations

import json
import re
from typing import Mapping

from ..protocol import Job
from .base import Additions, Listener, Listening
from .python import PLUGIN_FOLDER, serve

_START, _END = "[gpumatrix] starts ", "[gpumatrix] ends "  # plugin/gpumatrix_unittest_events.py prints them
_WITH_VALUE = ("-W", "-X")  # Python's options


class UnittestListener(Listener):
    banners = re.compile(
        r"^([-=]{70}|Ran \d+ tests? in .*|OK( \(.*\))?|FAILED \(.*\)|\[gpumatrix\] (starts|ends) .*|[.sxuEF]+)$",
        re.MULTILINE,
    )
    dumps_python = True
    marks = (_START, _END)

    def command(self, job: Job) -> list[str]:
        """Our script comes after Python's own options."""
        argv, place = job["argv"], 1
        while place < len(argv) and argv[place].startswith("-") and not argv[place].startswith("-m"):
            place += 2 if argv[place] in _WITH_VALUE else 1
        return [*argv[:place], f"{PLUGIN_FOLDER}/gpumatrix_unittest.py", *argv[place:]]

    def listen(self, to: Listening) -> Additions:
        return Additions([], {"GPUMATRIX_UNITTEST": json.dumps(serve(to))})

    def own_output(self, log: str, test: str) -> str | None:
        _, started, rest = log.rpartition(f"{_START}{test}\n")
        return rest.partition(f"{_END}{test}\n")[0] if started else None

    def marked_test(self, mark: str, started: Mapping[str, int], otherwise: str | None) -> str | None:
        _, is_start, test = mark.partition(_START)
        return (test if test in started else otherwise) if is_start else None

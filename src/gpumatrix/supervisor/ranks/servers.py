"""Keeps what a job's servers print after its end, and what sanitizers find in them.

The job's stream of events has ended by then, so the findings go to a file beside the log.
"""

from __future__ import annotations

import os

from ..output.logs import Log
from ..protocol import Emitter
from ..sanitizers.findings import Findings
from ..sanitizers.report_files import MOST_BYTES
from .tracker import Ranks

LOG = "servers.log"
FINDINGS = "servers.findings"  # a `finding` event on each line


class ServerOutput:
    def __init__(self, ranks: Ranks) -> None:
        folder, self._report_files = ranks.job["log"], list(ranks.report_files.values())
        self._fd = os.open(f"{folder}/{FINDINGS}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._emit = Emitter(self._fd)
        self._findings = Findings(ranks.job, None, None, ranks.reporting, self._emit)
        self._log = Log(f"{folder}/{LOG}", {}, ranks.reporting.scrubber, lambda *_: None, readers=[self._findings.feed])
        self._reports = b""

    def write(self, data: bytes) -> None:
        self._log.write(data)

    def note_findings(self) -> None:
        """Saves them as they come, in case a server is slow to end."""
        for files in self._report_files:
            news = list(files.news())
            self._findings.feed_files(news)
            self._reports += b"".join(written.text for written in news)[: max(0, MOST_BYTES - len(self._reports))]
        self._findings.send_settled()
        self._emit.flush()

    def close(self) -> None:
        self.note_findings()
        self._log.add_unread(self._reports)
        self._log.close()
        self._findings.close()
        self._emit.flush()
        os.close(self._fd)

"""One session's results folder and record, from the start of a run to its reports."""

import os
import shutil
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path

from gpumatrix import __version__
from gpumatrix.errors import ExitCode, GpumatrixError, Unavailable, UsageError
from gpumatrix.locks import Lock
from gpumatrix.matrix import Launch
from gpumatrix.options import Options
from gpumatrix.plan import Plan
from gpumatrix.results import LaunchResult, Record
from gpumatrix.sources import RESULTS_MARK


def claim_folder(wanted: Path) -> tuple[Path, Lock]:
    """Empties the folder of an earlier run's results. If a run is writing there now, takes NAME@2 instead."""
    for number in count(1):
        folder = wanted if number == 1 else wanted.with_name(f"{wanted.name}@{number}")
        folder.mkdir(parents=True, exist_ok=True)
        if (names := os.listdir(folder)) and RESULTS_MARK not in names:
            raise UsageError(f"{folder} holds files that are not results of gpumatrix; choose another --out")
        lock = Lock(folder / RESULTS_MARK)
        if lock.take():
            break
        lock.close()
    for path in folder.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path.name != RESULTS_MARK:
            path.unlink()
    (folder / ".gitignore").write_text("*\n")
    return folder, lock


class SessionRun:
    def __init__(self, plan: Plan, options: Options, on_launch: Callable[[str, LaunchResult], None]) -> None:
        self.plan, self._options, self._on_launch = plan, options, on_launch
        session = plan.session
        self.folder, self._lock = claim_folder(options.out.resolve() / session.name)
        self.record = Record(session.name, "incomplete", device=plan.device, suite=session.suite, version=__version__)
        self.record.sm, self.record.transport, self.record.family = session.sm, session.transport, session.family
        self.record.started, self.record.notes = time.time(), list(plan.notes)
        self.results: dict[str, LaunchResult] = {}
        self.error: GpumatrixError | None = None
        self.closed = False
        for launch in session.launches:
            if waiver := launch.waiver("skip"):
                self._skip(launch, f"waived: {waiver.reason}")
            elif options.build_only:
                self._skip(launch, "--build-only was given")
            elif reason := plan.left_out.get(launch.name):
                self._skip(launch, reason).left_out = True

    def _skip(self, launch: Launch, reason: str) -> LaunchResult:
        self.results[launch.name] = LaunchResult(launch.name, launch.ranks, "skipped", reason=reason, kind=launch.kind)
        return self.results[launch.name]

    def finish_launch(self, result: LaunchResult) -> None:
        self._on_launch(self.record.session, result)

    def lose_to_gpu(self, launch: Launch, reason: str) -> None:
        """Whatever the launch showed, it is no verdict on the tests."""
        result = self.results.get(launch.name) or self._skip(launch, reason)
        result.status, result.reason, result.cases = "cancelled", reason, []
        result.cause = result.rank = result.test = None
        self.fail(Unavailable(reason))
        self.finish_launch(result)

    def fail(self, error: GpumatrixError) -> None:
        self.error = self.error or error

    def close(self, signal: int | None, why_cancelled: str) -> Record:
        """Completes the record."""
        record, self.closed = self.record, True
        reason = "an error kept it from running" if self.error else why_cancelled
        record.launches = [
            self.results.get(each.name) or LaunchResult(each.name, each.ranks, "cancelled", kind=each.kind)
            for each in self.plan.session.launches
        ]
        for launch in record.launches:
            if launch.status == "cancelled" and not launch.reason:
                launch.reason = reason
        if self._options.filter is not None:
            _excuse_filtered(record.launches)
        record.seconds, record.error = round(time.time() - record.started, 3), str(self.error) if self.error else None
        record.exit_code = 128 + signal if signal else int(self._exit_code())
        ran = any(launch.status == "passed" or launch.failures for launch in record.launches)
        cut_short = any(launch.status == "cancelled" for launch in record.launches)
        if record.exit_code in (ExitCode.FAILED, ExitCode.BUILD):
            record.verdict = "failed"
        elif record.exit_code == ExitCode.PASSED and ran and not cut_short:
            record.verdict = "passed"
        return record

    def release(self) -> None:
        self._lock.close()

    def _exit_code(self) -> int:
        launches = self.record.launches
        if self.error:
            return self.error.exit_code
        if any(launch.status == "failed" for launch in launches):
            return ExitCode.FAILED
        if any(each.status == "cancelled" or (each.left_out and not self._options.allow_skips) for each in launches):
            return ExitCode.ENVIRONMENT
        return ExitCode.PASSED


def _excuse_filtered(launches: list[LaunchResult]) -> None:
    """--filter may leave some launches without a case, as long as it leaves some other launch one."""
    empty = [launch for launch in launches if launch.cause == "nothing-ran" and not launch.cases]
    if any(launch.cases for launch in launches):
        for launch in empty:
            launch.status, launch.reason, launch.cause, launch.failures = (
                "skipped",
                "--filter selects none of its cases",
                None,
                [],
            )

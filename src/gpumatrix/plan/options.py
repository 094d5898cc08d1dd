"""The options of a run."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gpumatrix.manifest.schema import Auto
from gpumatrix.plan.shards import Division, Timings
from gpumatrix.store.pins import Pins

NO_SANITIZER = "none"
LAST_SEED = 99999  # gtest's range


@dataclass(frozen=True)
class Options:
    runtime: str | None = None  # None: Docker if it answers
    device: str = "auto"
    toolchain: str = "auto"
    slots: int | None = None
    jobs: int | None = None
    fail_fast: bool = False
    filter: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    passed_env: dict[str, str] | None = None  # stands in for the caller's variables under pass-env
    seed: int = field(default_factory=lambda: random.randint(1, LAST_SEED))
    timeout_scale: float = 1
    out: Path = Path("gpumatrix-results")
    build_only: bool = False
    rebuild: bool = False
    allow_skips: bool = False
    image: str | None = None
    project_arguments: tuple[str, ...] = ()  # those that chose the project, to repeat in a rerun command
    by_nox: bool = False
    test_timeout: float | Auto | None = None
    resume: bool = True
    diagnose: bool = True
    wrapper: tuple[str, ...] | None = None  # None: the manifest's
    sanitize: str | None = None  # likewise; NO_SANITIZER turns the manifest's off
    follow: int | Literal["all"] | None = None  # the rank whose output is shown as it comes
    retries: int | None = None  # None: the manifest's
    fail_flaky: bool = False
    repeat: int = 1
    failed: bool = False  # the launches have been narrowed to what the last run left red
    timings: Timings = field(default_factory=dict)
    division: Division | None = None  # of which this run is one shard
    any_gpu: bool = False
    pins: Pins | None = None  # a record's versions of the packages, which count where there is no lock
    locking: bool = False  # the versions are chosen anew, for the lock
    cluster: str | None = None  # None: this host
    slurm_args: tuple[str, ...] = ()
    one_host: bool = False  # launches with `nodes` get all their ranks on this host
    record_untracked: bool = False  # the record gets the content of untracked files

    @property
    def resumes(self) -> bool:
        return self.resume and not self.fail_fast

    def seeds(self, own: Sequence[int] = ()) -> list[int]:
        """One for each repeat. They start with all of a launch's own, and then count up."""
        *others, last = own or [self.seed]
        counting = ((last - 1 + number) % LAST_SEED + 1 for number in range(max(1, self.repeat - len(others))))
        return [*others, *counting]

"""The options of a run."""

import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

NO_SANITIZER = "none"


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
    seed: int = field(default_factory=lambda: random.randint(1, 99999))  # gtest's range
    timeout_scale: float = 1
    out: Path = Path("gpumatrix-results")
    build_only: bool = False
    rebuild: bool = False
    allow_skips: bool = False
    image: str | None = None
    project_arguments: tuple[str, ...] = ()  # those that chose the project, to repeat in a rerun command
    by_nox: bool = False
    test_timeout: float | None = None
    resume: bool = True
    diagnose: bool = True
    wrapper: tuple[str, ...] | None = None  # None: the manifest's
    sanitize: str | None = None  # likewise; NO_SANITIZER turns the manifest's off
    follow: int | Literal["all"] | None = None  # the rank whose output is shown as it comes

    @property
    def resumes(self) -> bool:
        return self.resume and not self.fail_fast

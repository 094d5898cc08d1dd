"""What the `tensorrt-llm` project adds to the choice of sessions: its refusals, its remarks and --test's one launch."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from gpumatrix.errors import Unavailable, UsageError
from gpumatrix.matrix import Session
from gpumatrix.matrix.project import ProjectHook
from gpumatrix.tensorrt_llm import package
from gpumatrix.tensorrt_llm.checkout import check_buildable
from gpumatrix.tensorrt_llm.options import CheckoutOptions

PYTHON_NEEDS = "the Python suites need TensorRT-LLM 1.1 to 1.3, in layout B and with its TensorRT back end"


@dataclass(frozen=True)
class TensorRtLlmHook(ProjectHook):
    source: Path
    models: Path | None
    options: CheckoutOptions
    lost_lists: Mapping[str, str]  # why each gives no session, by its name
    unreadable: Sequence[str]  # why, for each list that `disagg` draws on and cannot read
    with_entries: Collection[str]  # the `disagg` sessions that have entries of the lists

    def narrow(self, sessions: list[Session], fits_host: Callable[[Session], bool], any_gpu: bool) -> list[Session]:
        """Keeps the first launch of --test that fits, as they are alternatives. If none does, the first says why."""
        if self.options.stage and any_gpu:  # no real GPU then rules out the blocks for other models
            sessions = [_without_optional(session) for session in sessions]
        if not self.options.test:
            return sessions
        each_alone = [replace(session, launches=(launch,)) for session in sessions for launch in session.launches]
        # Without a GPU, a test that is also listed for one would do less, or nothing.
        each_alone = [each for each in each_alone if each.gpus] or each_alone
        return [next(filter(fits_host, each_alone), each_alone[0])]

    def remarks(self, sessions: Sequence[Session]) -> Iterator[str]:
        for session in sessions:
            if remark := self._where_the_entries_are(session):
                yield remark

    def _where_the_entries_are(self, session: Session) -> str | None:
        others = sorted(name for name in self.with_entries if name.startswith(f"disagg-{session.sm}-"))
        if session.suite != "disagg" or session.name in others or not others:
            return None
        return f"no entry of the lists uses {session.transport} on SM {session.sm}; they run in {', '.join(others)}"

    def check_selection(self, patterns: Sequence[str], sessions: Sequence[Session]) -> None:
        """A run must not go green without the entries that a typo has taken away."""
        for name, why in self.lost_lists.items():
            if any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns or ["*"]):
                raise UsageError(f"{name} is among the sessions, but {why}; mend it, or leave it out")
        for session in sessions:
            if session.suite == "disagg" and self.unreadable:
                raise UsageError(f"{session.name} takes entries from every list, but {self.unreadable[0]}; mend it")

    def check_sessions(self, sessions: Sequence[Session]) -> None:
        source, models = self.source, self.models
        if not self.options.is_prebuilt:
            check_buildable(source)
        elif all(launch.framework.name == "gtest" for session in sessions for launch in session.launches):
            problem = f"{sessions[0].name} has only gtests here, and {package.NO_GTESTS}"
            raise UsageError("\n".join(filter(None, [problem, self._where_the_entries_are(sessions[0])])))
        for session in sessions:
            # Not by `requires`, which would search the whole of a shared models folder for links.
            if models and not models.is_dir() and any("LLM_MODELS_ROOT" in launch.env for launch in session.launches):
                raise Unavailable(f"{session.name}: {models} is no folder; name that of the models with --models")
            is_ours = any(launch.program.startswith("{project}") for launch in session.launches)
            if is_ours and not (source / "tensorrt_llm/_tensorrt_engine").is_dir():
                raise UsageError(f"{session.name}: {PYTHON_NEEDS}, and {source} has no tensorrt_llm/_tensorrt_engine")


def _without_optional(session: Session) -> Session:
    return replace(session, launches=tuple(each for each in session.launches if not each.optional) or session.launches)

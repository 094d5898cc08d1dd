"""How long each launch took when it last passed, for the scheduler. They are a part of the project's history."""

from functools import cached_property

from gpumatrix.results.history import RunHistory


class Durations:
    def __init__(self, project: str, history: RunHistory | None = None) -> None:
        self.history = history or RunHistory(project)

    @cached_property
    def _known(self) -> dict[str, float]:
        return self.history.durations()

    def get(self, key: str) -> float | None:
        return self._known.get(key)

    def record(self, key: str, seconds: float) -> None:
        self.history.add_duration(key, seconds)

    def save(self) -> None:
        self.history.save()

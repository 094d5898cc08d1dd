"""Knows the random generators that imports make, so that each fork can seed them anew."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterator


class Generators:
    def __init__(self) -> None:
        self._reseeds: list[Callable[[], object]] = []
        self._states: list[tuple[Callable[[], object], object]] = []  # of the global ones, as they were made
        self._is_global_one_seeded = False
        self._unseeded: dict[int, Any] = {}  # instances of random.Random
        self.ids: dict[object, Any] = {}  # the random UUIDs that imports have made, by each form of theirs

    def __iter__(self) -> Iterator[Callable[[], object]]:
        return iter([*self._reseeds, *(each.seed for each in list(self._unseeded.values()))])

    def note_import(self, name: str) -> None:
        module: Any = sys.modules[name]
        if name == "random":  # its global generator sees to a fork by itself
            self._follow_seeds(module)
        elif name == "uuid":
            self._follow_ids(module)
        elif name == "numpy.random":
            self._add(module.seed, lambda: module.get_state()[1].tobytes())
        elif name == "torch" and hasattr(module, "default_generator"):
            self._add(module.default_generator.seed, module.default_generator.initial_seed)
        elif name == "multiprocessing.process":
            self._reseeds.append(lambda: setattr(module.current_process(), "authkey", os.urandom(32)))

    def objection(self) -> str | None:
        if self._is_global_one_seeded or any(state() != first for state, first in self._states):
            return "seeds or uses a global random generator"
        return None

    def _add(self, reseed: Callable[[], object], state: Callable[[], object]) -> None:
        self._reseeds.append(reseed)
        self._states.append((state, state()))

    def _follow_seeds(self, random: Any) -> None:
        """Only while imports run: the forks' own generators are theirs."""
        seed, seed_global_one = random.Random.seed, random.seed

        def note_seed(generator: Any, a: object = None, *rest: Any, **options: Any) -> None:
            if sys.modules["gpumatrix_process"].stand_in is None:
                self._unseeded.pop(id(generator), None)
                self._unseeded.update({id(generator): generator} if a is None else {})
            seed(generator, a, *rest, **options)

        def note_global_seed(a: object = None, *rest: Any, **options: Any) -> None:
            self._is_global_one_seeded |= a is not None
            seed_global_one(a, *rest, **options)

        def restore() -> None:
            random.Random.seed, random.seed = seed, seed_global_one

        random.Random.seed, random.seed = note_seed, note_global_seed
        self._reseeds.append(restore)

    def _follow_ids(self, uuid: Any) -> None:
        uuid4 = uuid.uuid4

        def note_id() -> Any:
            made = uuid4()
            if sys.modules["gpumatrix_process"].stand_in is None:
                self.ids.update(dict.fromkeys([made, made.hex, str(made)], made))
            return made

        uuid.uuid4 = note_id
        self._reseeds.append(lambda: setattr(uuid, "uuid4", uuid4))

"""Keeps the supervisors of a job's nodes in step. They open no connection: the controller is between them.

A message has a `what`. One that has an `id` too is a question, and gets one `answer` with that id.

To a node:   `ready` asks whether it can start, and for a port; `go` has the port that all are to use.
             `ping` asks it to pass on all that its ranks have said so far.
             `stacks`, `blocked` and `still-blocked` ask about ranks that make no progress; `release` ends the look.
             `wind-up`: the job is over on another node. `finish`: it is on all, so processes may be ended.
From a node: `done`: it has learnt all that it can from its processes, and waits for `finish`.
Both ways:   `daemon` and `daemon-ended`: see daemons.py.
"""

from __future__ import annotations

import json
from collections import deque
from typing import Any, Callable, Dict

from ..plugin import gpumatrix_ports
from ..protocol import Emitter, Placement, own_share

Message = Dict[str, Any]
EVENT = "peer"


class Peers:
    def __init__(self, placement: Placement, emit: Emitter) -> None:
        self._emit = emit
        self.node, self.is_first = own_share(placement)["node"], placement["node_index"] == 0
        self.port: int | None = None  # once the job may start
        self.is_wound_up = self.may_finish = self.is_done = False
        self._messages: deque[Message] = deque()
        self._handlers: dict[str, Callable[[Message], None]] = {}

    def receive(self, text: bytes) -> None:
        """Queues a message for `step`, since acting on it may run the loop in which this is called."""
        message = json.loads(text)
        if message["what"] == "go":
            self.port = message["port"]
        elif message["what"] == "wind-up":
            self.is_wound_up = True
        elif message["what"] == "finish":
            self.may_finish = True
        else:
            self._messages.append(message)

    def on(self, what: str, handler: Callable[[Message], None]) -> None:
        """Sets the handler for a kind of message. Messages wait until they have one."""
        self._handlers[what] = handler

    def step(self) -> bool:
        """Handles the waiting messages, and says whether there were any."""
        has_acted = False
        while message := next((each for each in self._messages if each["what"] in self._handlers), None):
            self._messages.remove(message)
            self._handlers[message["what"]](message)
            has_acted = True
        return has_acted

    def tell(self, what: str, **details: Any) -> None:
        self._emit(EVENT, what=what, **details)
        self._emit.flush()

    def answer(self, question: Message, value: Any = None) -> None:
        self.tell("answer", id=question["id"], value=value)

    def get_ready(self) -> None:
        self.on("ready", lambda question: self.answer(question, gpumatrix_ports.reserve() if self.is_first else None))

    def say_done(self) -> None:
        if not self.is_done:
            self.is_done = True
            self.tell("done")

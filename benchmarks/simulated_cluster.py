"""Stands in for Slurm's commands, and for the agents that srun would start. Its first argument is the command's name.

Each agent tells what real ranks of gtest would: 1,000 tests that pass, as they run and then from their reports.
"""

import json
import os
import sys
import zlib
from typing import Any

TESTS = [f"Suite{number // 50}.Test{number}" for number in range(1000)]


class Launch:
    def __init__(self, number: bytes, job: dict[str, Any]) -> None:
        self._number, self._checksum = number, 0
        self._here, seats = job["placement"]["node_index"], job["placement"]["shares"]
        first = sum(seat["ranks"] for seat in seats[: self._here])
        self._ranks = range(first, first + seats[self._here]["ranks"])

    def take(self, message: dict[str, Any]) -> None:
        if "id" in message:
            self._say("peer", what="answer", id=message["id"], value=20000 if message["what"] == "ready" else None)
        elif message["what"] == "go":
            self._run_tests()
        elif message["what"] == "finish":
            self._report()

    def _run_tests(self) -> None:
        self._say_of_each("rank-started")
        self._say_of_each("tests-started")
        for test in TESTS:
            self._say_of_each("test-started", test=test)
            self._say_of_each("test-ended", test=test, outcome="passed", seconds=0.001, message="")
        self._say_of_each("tests-ended")
        self._say_of_each("rank-ended", status=0)
        if self._here == 0:
            self._say("launcher-ended", status=0)
        self._say("peer", what="done")

    def _report(self) -> None:
        for rank in self._ranks:
            for test in TESTS:
                self._say("case", test=test, outcome="passed", seconds=0.001, message="", rank=rank)
            self._say("report", error=None, rank=rank)
        self._write(json.dumps({"event": "end", "checksum": self._checksum}).encode())
        self._write(b"closed")

    def _say_of_each(self, event: str, **details: object) -> None:
        for rank in self._ranks:
            self._say(event, **details, rank=rank)

    def _say(self, event: str, **details: object) -> None:
        line = json.dumps({"event": event, "t": 1.0, **details}).encode()
        self._checksum = zlib.crc32(line + b"\n", self._checksum)
        self._write(line)

    def _write(self, line: bytes) -> None:
        sys.stdout.buffer.write(b"%s %s\n" % (self._number, line))


def agent() -> None:
    launches: dict[bytes, Launch] = {}
    print("0 alive", flush=True)
    for line in sys.stdin.buffer:
        number, _, request = line.strip().partition(b" ")
        if request == b"alive":
            sys.stdout.buffer.write(b"0 alive\n")
        elif request.startswith(b"{"):
            launches[number] = Launch(number, json.loads(request))
        elif request.startswith(b"peer "):
            launches[number].take(json.loads(request.removeprefix(b"peer ")))
        sys.stdout.buffer.flush()


def main(name: str, *arguments: str) -> None:
    nodes = [f"n{number}" for number in range(int(os.environ["SIMULATED_NODES"]))]
    if name == "scontrol":
        grants = "".join(f"\n  Nodes={node} CPU_IDs=0-7 Mem=0 GRES=" for node in nodes)
        print(f"JobId=1 JobName=x\n  JobState=RUNNING Reason=None{grants}")
    elif name == "sinfo":
        print("\n".join(f"{node}|{'127.0.0.1' if '%o' in arguments[-1] else '(null)'}" for node in nodes))
    elif "env" in arguments:
        agent()
    else:  # the agent that tells what its node has is a real one
        command = arguments[arguments.index(sys.executable) :]
        os.execv(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])

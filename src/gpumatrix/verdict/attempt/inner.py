"""What is known of the processes that a program has started by itself."""

from collections import defaultdict

from gpumatrix.results import Failure
from gpumatrix.supervisor import events


class InnerProcesses:
    def __init__(self) -> None:
        self.by_id: dict[str, events.InnerProcess] = {}
        self.groups: dict[int, dict[str, None]] = defaultdict(dict)  # the ids of their ranks
        self.failures: dict[str | None, list[events.InnerFailure]] = defaultdict(list)  # by test
        self.stuck: events.InnerStuck | None = None

    def follow(self, event: events.InnerProcess | events.InnerFailure | events.InnerStuck) -> None:
        match event["event"]:
            case "inner-process":
                self.by_id[event["id"]] = event
                if event["group"] is not None:
                    self.groups[event["group"]][event["id"]] = None
            case "inner-failure":
                self.failures[event["test"]].append(event)
            case "inner-stuck":
                self.stuck = event

    def members(self, group: int | None) -> list[events.InnerProcess]:
        return [self.by_id[each] for each in self.groups.get(group or 0, ())]

    def own_rank_of(self, failure: Failure) -> int | None:
        """Returns the launch's rank from which the failure's inner rank descends, if it has one."""
        members = sorted(self.members(failure.group), key=lambda each: each["number"] != failure.rank)
        return members[0]["rank"] if members else None

    def peers(self, process: events.InnerProcess) -> list[events.InnerProcess]:
        """Returns the ranks of its group, itself among them."""
        return self.members(process["group"]) or [process]

    def is_missed(self, process_id: str) -> bool:
        """Says whether the process has failed or ended by itself, and so will serve none that waits for it."""
        process = self.by_id.get(process_id)
        return bool(process and not process["is_killed"] and (process["is_idle"] or process["has_ended"]))

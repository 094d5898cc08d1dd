"""The timings file, which `report` writes and by which shards are divided."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from gpumatrix.errors import UsageError
from gpumatrix.plan.shards import Timing, Timings
from gpumatrix.results.record import LaunchResult, Record
from gpumatrix.results.runs.collect import LONGEST_TIME
from gpumatrix.store.limits import LARGEST_RESULTS, read_limited

FILE_NAME = "timings.json"
FORMAT = 1


@dataclass
class _TimingsFile:
    format: int
    launches: dict[str, Timing] = field(default_factory=dict)


def read_timings(path: Path) -> Timings:
    import msgspec

    remedy = f"give the {FILE_NAME} that `gpumatrix report` wrote, or leave --timings out on every runner"
    try:
        content = msgspec.convert(json.loads(read_limited(path.expanduser(), LARGEST_RESULTS, remedy)), _TimingsFile)
    except OSError as error:
        raise UsageError(f"--timings {path} cannot be read ({error.strerror}); {remedy}") from None
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise UsageError(f"--timings {path} is cut off or holds no timings ({error!s:.200}); {remedy}") from None
    if content.format > FORMAT:
        raise UsageError(f"--timings {path} has format {content.format}, and this gpumatrix reads {FORMAT}; upgrade it")
    for name, timing in content.launches.items():
        if not all(0 <= each < LONGEST_TIME for each in (timing.seconds, timing.gpus, *timing.tests.values())):
            raise UsageError(f"--timings {path} holds an impossible time for {name!r:.200}; {remedy}")
    return content.launches


def render(records: Sequence[Record], earlier: Timings) -> str:
    """Returns the file's text. A failure may end a launch early or late, so its time counts only as a last resort."""
    timings = dict(earlier)
    for record in records:
        for launch in record.launches:
            name = f"{record.session}/{launch.name}"
            is_whole = record.settings.filter is None and launch.has_all_tests
            if is_whole and (launch.status == "passed" or (launch.status == "failed" and name not in timings)):
                timings[name] = _timing(launch)
    return json.dumps(asdict(_TimingsFile(FORMAT, dict(sorted(timings.items())))), indent=1) + "\n"


def _timing(launch: LaunchResult) -> Timing:
    first = launch.attempts[0] if launch.attempts else None
    gpus = first.gpus if first and first.gpus is not None else launch.gpus
    is_split = first and (first.part or first.shard)
    tests = {case.name: max(case.seconds, 0) for case in launch.cases if is_split and case.outcome == "passed"}
    return Timing(round(min(max(launch.work, 0), LONGEST_TIME - 1), 3), len(gpus), tests)

"""The command line. The options of a run come from the table in `plan/options.py`."""

import argparse
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from gpumatrix import __version__
from gpumatrix.argument_types import assignment, checked, path
from gpumatrix.errors import UsageError
from gpumatrix.manifest.schema import read_sm
from gpumatrix.manifest.tables import AXES, MAX_RANKS
from gpumatrix.plan.options import OPTIONS, HelpSection, whole_number
from gpumatrix.plan.shards import MOST_SHARDS
from gpumatrix.projects import add_project
from gpumatrix.runtime import DEFAULT_ENGINE, ENGINES

_RUNTIMES = [*ENGINES, "host"]
_EXCLUSIVE_OPTIONS = ("cluster", "one_host")


class Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        # The value of --slurm-args starts with a dash, and argparse would take it for an option of ours.
        words = list(sys.argv[1:] if args is None else args)
        while "--slurm-args" in words[:-1]:
            place = words.index("--slurm-args")
            words[place : place + 2] = ["=".join(words[place : place + 2])]
        return super().parse_known_args(words, namespace)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def _values_of(axis: str) -> Callable[[str], list[str]]:
    """Makes the converter of an axis's values, which commas separate."""
    read = checked(read_sm) if axis == "sm" else str.lower
    return lambda text: [read(each.strip()) for each in text.split(",")]


def _axis_and_values(text: str) -> tuple[str, list[str]]:
    name, values = assignment(text)
    return name.lower(), _values_of(name.lower())(values)


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r" *([0-9]{1,9}) */ *([0-9]{1,9}) *", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= MOST_SHARDS:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not K/N; count K from 1 to N, as in 2/4, and keep N at or below {MOST_SHARDS}"
        )
    return int(found[1]), int(found[2])


def _quantity(units: dict[str, int], example: str) -> Callable[[str], float]:
    def convert(text: str) -> float:
        found = re.fullmatch(r"(\d+\.?\d*) ?([a-z]?)(?:i?b|ays?|ours?|eeks?)?", text.lower())
        if not found or found[2] not in units or not math.isfinite(float(found[1])):
            raise argparse.ArgumentTypeError(f"{text!r} is not valid; write it as in {example}")
        return float(found[1]) * units[found[2]]

    return convert


def _add_options(parser: argparse.ArgumentParser, *sections: HelpSection, without: str = "") -> None:
    for section in sections:
        _add_to_group(parser.add_argument_group(section.value), section, without)


def _add_to_group(group: argparse._ArgumentGroup, section: HelpSection, without: str = "") -> None:
    one_of = group.add_mutually_exclusive_group() if section is HelpSection.CLUSTER else group
    for name, spec in OPTIONS.items():
        if spec.section is not section or name == without:
            continue
        keywords = dict(spec.argparse)
        if name == "runtime":
            keywords |= {"choices": _RUNTIMES, "help": f"default: {DEFAULT_ENGINE} if it answers"}
        (one_of if name in _EXCLUSIVE_OPTIONS else group).add_argument(*spec.flags, dest=name, **keywords)


def _add_selection(parser: argparse.ArgumentParser, sessions: str | int, without: str = "") -> None:
    parser.add_argument("sessions", nargs=sessions, metavar="SESSION", help="a name or a glob")
    add_project(parser)
    group = parser.add_argument_group(HelpSection.NARROWING.value)
    for name in (*AXES, "tag"):
        group.add_argument(f"--{name}", type=_values_of(name), action="extend", default=[], help=f"only this {name}")
    summary = "only this value of any axis"
    group.add_argument("--axis", type=_axis_and_values, metavar="NAME=VALUE", action="append", default=[], help=summary)
    group.add_argument("--only", metavar="LAUNCH", action="append", default=[], help="only this launch")
    _add_to_group(group, HelpSection.NARROWING, without)


def _add_all_options(parser: argparse.ArgumentParser) -> None:
    _add_options(parser, HelpSection.ENVIRONMENT, HelpSection.RUNNING, HelpSection.CLUSTER)
    group = parser.add_argument_group(HelpSection.AGAIN.value)
    _add_to_group(group, HelpSection.AGAIN)
    group.add_argument(
        "--shard", type=_shard, metavar="K/N", help="only the Kth of N parts of the launches and their tests"
    )
    group.add_argument("--timings", type=path, metavar="FILE", help="from `report`: makes the shards equally long")
    _add_options(parser, HelpSection.TOOLS)


def build_parser() -> Parser:
    parser = Parser(prog="gpumatrix", description="Run multi-GPU tests as a matrix of sessions.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"gpumatrix {__version__}")
    parser.add_argument("-C", dest="folder", type=path, metavar="DIR", help="the folder of gpumatrix.toml")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, handler: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.set_defaults(handler=handler)  # MODULE:FUNCTION, in cli/commands
        return added

    run = command("run", "run:main", "run sessions")
    _add_selection(run, "*")  # a checkout's own options may choose them
    _add_all_options(run)
    listing = command("list", "listing:list_sessions", "list the sessions, or their tests")
    _add_listing(listing)
    summary = "build the sessions, and list their tests"
    listing.add_argument(
        "--tests",
        dest="handler",
        action="store_const",
        const="list_tests:main",
        default="listing:list_sessions",
        help=summary,
    )
    _add_options(listing, HelpSection.ENVIRONMENT, without="out")
    plan = command("plan", "listing:show_plans", "show what would be built and launched")
    _add_listing(plan)
    _add_all_options(plan)  # so that `plan` can stand in for `run` in any command line
    shell = command("shell", "interactive:shell", "open a shell in a session's environment, built and ready")
    _add_selection(shell, 1)
    _add_options(shell, HelpSection.ENVIRONMENT, HelpSection.RUNNING)
    shell.set_defaults(one_host=True)
    debug = command(
        "debug", "interactive:debug", "run one rank of a launch under gdb or cuda-gdb, while the others run"
    )
    _add_debug(debug)
    _add_history(command("history", "history:main", "show the flakiest and the slowest tests of earlier runs"))
    doctor = command("doctor", "doctor:main", "check this host or a cluster, and say how to mend it")
    add_project(doctor)
    _add_options(doctor, HelpSection.CLUSTER, without="one_host")
    lock = command("lock", "lock:main", "pin the packages of [environment] in gpumatrix.lock")
    add_project(lock)
    lock.add_argument(
        "--runtime", type=str.lower, choices=_RUNTIMES, help="where pip chooses; default: in your own image"
    )
    _add_clean(command("clean", "clean:main", "show what the caches hold, prune them, and remove leftover containers"))
    _add_repro(command("repro", "repro:main", "repeat a recorded failure"))
    init = command("init", "init:main", "start a manifest for an existing project")
    init.add_argument("-C", dest="folder", type=path, metavar="DIR", default=argparse.SUPPRESS, help="the project")
    init.add_argument("--kind", choices=["cmake", "meson", "pytest"], help="default: by what the folder holds")
    summary = "write a GitHub workflow too; the value says where gpumatrix is, by default where pip found it"
    init.add_argument("--github", nargs="?", metavar="OWNER/REPO@REF", default=argparse.SUPPRESS, help=summary)
    command("schema", "listing:print_schema", "print the manifest's JSON Schema")
    _add_matrix(command("matrix", "matrix:main", "print a GitHub Actions job matrix"))
    _add_report(command("report", "report:main", "merge results into one report, and fail if any is red or missing"))
    return parser


def _add_listing(parser: argparse.ArgumentParser) -> None:
    _add_selection(parser, "*")
    parser.add_argument("--json", action="store_true")


def _add_history(parser: argparse.ArgumentParser) -> None:
    _add_selection(parser, "*", without="filter")
    parser.set_defaults(filter=None)
    parser.add_argument(
        "--limit", type=whole_number(1, 1000), metavar="N", default=10, help="tests in each list; default: 10"
    )
    parser.add_argument("--json", action="store_true")


def _add_debug(parser: argparse.ArgumentParser) -> None:
    _add_selection(parser, 1)
    parser.add_argument(
        "--rank",
        type=whole_number(0, MAX_RANKS),
        metavar="N",
        help="default: 0, or the program itself if it starts its own ranks",
    )
    _add_options(parser, HelpSection.ENVIRONMENT, HelpSection.RUNNING, HelpSection.CLUSTER)
    _add_options(parser, HelpSection.TOOLS, without="sanitize")


def _add_repro(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("record", metavar="RECORD", help="a run.json, a results folder, a zip, or a GitHub run's URL")
    parser.add_argument("--session", action="append", default=[], help="only this session of the record")
    parser.add_argument("--only", metavar="LAUNCH", action="append", default=[], help="only this launch")
    parser.add_argument("--here", action="store_true", help="use the working tree; exit 125 if it cannot be tested")
    parser.add_argument("--repeat", type=whole_number(1, 99999), metavar="N", default=1, help="run N times")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--shell", action="store_true", help="open the environment instead of running")
    instead.add_argument("--debug", action="store_true", help="open the failed test, on its rank, in a debugger")
    parser.add_argument("-y", "--yes", action="store_true", help="accept the record's diff, image and variables")
    parser.add_argument("--sm", type=checked(read_sm), help="another SM than the recorded one")
    add_project(parser)
    _add_options(parser, HelpSection.ENVIRONMENT, HelpSection.CLUSTER, HelpSection.TOOLS, without="one_host")
    parser.set_defaults(device=None, timeout_scale=None, out=Path("gpumatrix-results/repro"))


def _add_matrix(parser: argparse.ArgumentParser) -> None:
    _add_selection(parser, "*")
    _add_options(parser, HelpSection.CLUSTER)
    parser.add_argument("--allow-skips", action="store_true", help="leave out the sessions that need a cluster")
    parser.add_argument("--labels", metavar="LIST", help="runner labels, with {sm}, {gpus} and own axes to fill in")
    summary = "what goes to GitHub's own runners; auto: the sessions that need no GPU"
    parser.add_argument("--hosted", choices=["auto", "all", "none"], default="none", help=summary)
    parser.add_argument("--runner-gpus", metavar="LIST", help="the GPU counts that runners have, such as 1,4,8")
    parser.add_argument(
        "--shards", type=whole_number(1, MOST_SHARDS), metavar="N", default=1, help="up to N jobs for each build"
    )


def _add_report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", type=path, metavar="DIR", help="results, at any depth")
    parser.add_argument("--expect", metavar="NAMES", action="append", default=[], help="sessions that must be there")
    parser.add_argument("--timings", type=path, metavar="FILE", help="earlier timings, kept for what did not run now")
    parser.add_argument(
        "--out", type=path, metavar="DIR", default=Path("gpumatrix-report"), help="default: %(default)s"
    )


def _add_clean(parser: argparse.ArgumentParser) -> None:
    age = _quantity({"s": 1, "m": 60, "h": 3600, "d": 86400, "": 86400, "w": 604800}, "12h, 7d or 2w")
    size = _quantity({"": 1, "b": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}, "500M or 20G")
    parser.add_argument("--older-than", type=age, metavar="AGE", help="remove what was last used before, such as 7d")
    parser.add_argument(
        "--max-size", type=size, metavar="SIZE", help="remove the least recently used, down to such as 20G"
    )
    parser.add_argument("--all", action="store_true", help="remove all that is not in use")
    parser.add_argument(
        "--job", metavar="LABEL", help="only remove the containers of runs that had GPUMATRIX_JOB=LABEL"
    )

"""The command line. It needs only the standard library, as the noxfile reads it too."""

import argparse
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from gpumatrix import __version__
from gpumatrix.errors import UsageError
from gpumatrix.manifest.schema import SECONDS, count, read_sm
from gpumatrix.manifest.tables import ARGUMENTS, AXES, MAX_RANKS, RETRIES, TEST_TIMEOUT
from gpumatrix.matrix.checkout_options import checkout_options
from gpumatrix.plan.command_line import ProjectChoice
from gpumatrix.plan.options import LAST_SEED, NO_SANITIZER
from gpumatrix.plan.shards import MOST_SHARDS
from gpumatrix.projects import Project, load_project
from gpumatrix.runtime import DEFAULT_ENGINE, ENGINES
from gpumatrix.supervisor.sanitizers import SANITIZERS

T = TypeVar("T")
DEFAULT_OUT = Path("gpumatrix-results")


class Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """The value of --slurm-args starts with a dash, and argparse would take it for an option of ours."""
        words = list(sys.argv[1:] if args is None else args)
        while "--slurm-args" in words[:-1]:
            place = words.index("--slurm-args")
            words[place : place + 2] = ["=".join(words[place : place + 2])]
        return super().parse_known_args(words, namespace)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def _checked(read: Callable[[str, str], T]) -> Callable[[str], T]:
    def convert(text: str) -> T:
        try:
            return read(text, "")
        except UsageError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def _listed(read: Callable[[str], str]) -> Callable[[str], list[str]]:
    return lambda text: [read(each.strip()) for each in text.split(",")]


def _path(text: str) -> Path:
    try:
        Path(text).expanduser()
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"{text!r} starts with no known user's home; give the whole path") from None
    return Path(text)


def _assignment(text: str) -> tuple[str, str]:
    if not (found := re.fullmatch(r"([^=\s]+)=(.*)", text, re.DOTALL)):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return found[1], found[2]


def _axis_values(text: str) -> tuple[str, list[str]]:
    name, values = _assignment(text)
    read = _checked(read_sm) if name.lower() == "sm" else str.lower
    return name.lower(), _listed(read)(values)


def _followed(text: str) -> int | str:
    if text == "all":
        return text
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is no rank's number; give one, or put --follow after the sessions")
    return int(text)


def _binaries(text: str) -> str:
    if text and not text.endswith(".whl"):
        raise argparse.ArgumentTypeError(f"{text!r} is no .whl file; give one, or put --precompiled after the sessions")
    return text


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


def add_project(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("project")
    group.add_argument(
        "-C", dest="folder", type=_path, metavar="DIR", default=argparse.SUPPRESS, help="the folder of gpumatrix.toml"
    )
    group.add_argument(
        "--source", type=_path, metavar="DIR", help="a TensorRT-LLM checkout: selects that built-in project"
    )
    group.add_argument("--models", type=_path, metavar="DIR", help="the folder that {models} stands for")
    group.add_argument("--image", metavar="NAME", help="a ready image, in place of the project's")
    group.add_argument(
        "--waivers", type=_path, metavar="FILE", action="append", default=[], help="a file of further [[waivers]]"
    )
    group = parser.add_argument_group("with --source")
    group.add_argument("--stage", metavar="NAME", help="what this stage of upstream's Jenkins runs")
    group.add_argument("--test", metavar="ID", help="one test, as upstream's report names it, even if it is waived")
    group.add_argument("--no-waives", action="store_true", help="also run what upstream's waives.txt skips")
    group.add_argument("--wheel", type=_path, metavar="FILE", help="test this wheel, and compile nothing")
    group.add_argument("--release", metavar="VERSION", help="test NVIDIA's release image, and compile nothing")
    group.add_argument(
        "--precompiled",
        type=_binaries,
        nargs="?",
        const="",
        metavar="WHEEL",
        help="test the checkout's Python over the binaries of a wheel; default: NVIDIA's, of the same version",
    )


def project_choice(arguments: argparse.Namespace) -> ProjectChoice:
    folder = getattr(arguments, "folder", None)
    options = checkout_options(arguments)
    return ProjectChoice(folder, arguments.source, arguments.models, arguments.image, arguments.waivers, options)


def project_from(arguments: argparse.Namespace) -> Project:
    return load_project(*project_choice(arguments))


def slurm_arguments(arguments: argparse.Namespace) -> tuple[str, ...]:
    words = tuple(getattr(arguments, "slurm_args", ()))
    if words and not arguments.cluster:
        raise UsageError("--slurm-args is for a cluster; add --cluster slurm")
    return words


def _add_selection(parser: argparse.ArgumentParser, sessions: str | int, filters: bool = True) -> None:
    parser.add_argument("sessions", nargs=sessions, metavar="SESSION", help="a name or a glob")
    add_project(parser)
    group = parser.add_argument_group("narrowing")
    for name in (*AXES, "tag"):
        read = _checked(read_sm) if name == "sm" else str.lower
        group.add_argument(f"--{name}", type=_listed(read), action="extend", default=[], help=f"only this {name}")
    group.add_argument(
        "--axis",
        type=_axis_values,
        metavar="NAME=VALUE",
        action="append",
        default=[],
        help="only this value of any axis",
    )
    group.add_argument("--only", metavar="LAUNCH", action="append", default=[], help="only this launch")
    parser.set_defaults(filter=None)
    if filters:
        group.add_argument("--filter", metavar="PATTERN", help="only these tests, as their framework's filter")


def _add_environment(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("environment")
    group.add_argument(
        "--runtime", type=str.lower, choices=[*ENGINES, "host"], help=f"default: {DEFAULT_ENGINE} if it answers"
    )
    group.add_argument("--device", type=str.lower, choices=["auto", "gpu", "cpu"], default="auto")
    group.add_argument(
        "--toolchain", choices=["auto", "path", "pinned"], default="auto", help="the host runtime's tools"
    )
    group.add_argument(
        "--env", type=_assignment, metavar="NAME=VALUE", action="append", default=[], help="for every rank"
    )
    group.add_argument(
        "--timeout-scale", type=_checked(SECONDS.read), metavar="X", default=1, help="multiplies timeouts"
    )
    group.add_argument("--out", type=_path, metavar="DIR", default=DEFAULT_OUT, help="default: %(default)s")


def _add_tools(parser: argparse.ArgumentParser, sanitizes: bool = True) -> None:
    group = parser.add_argument_group("looking into the ranks")
    group.add_argument(
        "--follow",
        type=_followed,
        nargs="?",
        const="all",
        metavar="RANK",
        help="show the output of all ranks, or of one",
    )
    group.add_argument(
        "--wrapper", type=_checked(ARGUMENTS.read), metavar="WORDS", help="put before each rank's program; has {rank}"
    )
    parser.set_defaults(sanitize=None)
    if sanitizes:
        tools = [*SANITIZERS, NO_SANITIZER]
        group.add_argument("--sanitize", type=str.lower, choices=tools, help="check every rank with this tool")


def _add_running(parser: argparse.ArgumentParser) -> None:
    _add_environment(parser)
    group, positive = parser.add_argument_group("running"), _checked(count(1, 99999).read)
    group.add_argument("--slots", type=positive, metavar="N", help="on the CPU, pack launches as on N GPUs")
    group.add_argument("-j", "--jobs", type=positive, metavar="N", help="at most N launches at a time")
    group.add_argument("-x", "--fail-fast", action="store_true", help="stop at the first failure; implies --no-resume")
    group.add_argument(
        "--test-timeout",
        type=_checked(TEST_TIMEOUT.read),
        metavar="S",
        help="seconds without a test starting or ending, or auto",
    )
    group.add_argument("--no-resume", action="store_true", help="after a crash or a hang, leave the other tests unrun")
    group.add_argument("--no-diagnose", action="store_true", help="run no crash or GPU fault again for its line")
    group.add_argument("--seed", type=positive, metavar="N", help="the ranks' hash and shuffle seed; default: random")
    group.add_argument("--build-only", action="store_true", help="stop after the build; needs no GPU")
    group.add_argument("--rebuild", action="store_true", help="build from an empty tree")
    group.add_argument("--allow-skips", action="store_true", help="a launch that does not fit this host is no error")
    group.add_argument("--any-gpu", action="store_true", help="also on other GPU models than a launch asks for")
    parser.set_defaults(retries=None, fail_flaky=False, failed=False, repeat=1, record_untracked=False)


def _add_cluster(parser: argparse.ArgumentParser, runs: bool = True) -> None:
    group = parser.add_argument_group("several nodes")
    where = group.add_mutually_exclusive_group()
    where.add_argument("--cluster", type=str.lower, choices=["slurm"], help="use the nodes of this cluster")
    if runs:
        where.add_argument("--one-host", action="store_true", help="put all ranks of a launch with `nodes` here")
    group.add_argument(
        "--slurm-args",
        type=_checked(ARGUMENTS.read),
        action="extend",
        default=[],
        metavar="WORDS",
        help="further options of salloc, such as '--partition=gpu --nodes=4'",
    )


def _add_sharing(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("running again, and on several runners")
    group.add_argument(
        "--retries", type=_checked(RETRIES.read), metavar="N", help="run a failed test up to N more times"
    )
    group.add_argument("--fail-flaky", action="store_true", help="a test that passes only on a retry is a failure")
    group.add_argument("--failed", action="store_true", help="only the tests that failed or did not run last time")
    group.add_argument(
        "--repeat",
        type=_checked(count(1, LAST_SEED).read),
        metavar="N",
        default=1,
        help="run N times, each with another seed",
    )
    group.add_argument(
        "--record-untracked", action="store_true", help="put untracked files into run.json, for `repro` to restore"
    )
    group.add_argument("--shard", type=_shard, metavar="K/N", help="only the Kth of N parts of the launches")
    group.add_argument("--timings", type=_path, metavar="FILE", help="from `report`: makes the shards equally long")


def build_parser() -> Parser:
    parser = Parser(prog="gpumatrix", description="Run multi-GPU tests as a matrix of sessions.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"gpumatrix {__version__}")
    parser.add_argument("-C", dest="folder", type=_path, metavar="DIR", help="the folder of gpumatrix.toml")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, module: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.set_defaults(module=module)
        return added

    run = command("run", "run", "run sessions")
    _add_selection(run, "*")  # --stage and --test need none
    _add_running(run)
    _add_cluster(run)
    _add_sharing(run)
    _add_tools(run)
    _add_listing(command("list", "listing", "list the sessions"))
    plan = command("plan", "listing", "show what would be built and launched")
    _add_listing(plan)
    _add_running(plan)  # so that `plan` can stand in for `run` in any command line
    _add_cluster(plan)
    _add_sharing(plan)
    _add_tools(plan)
    shell = command("shell", "shell", "open a shell in a session's environment, built and ready")
    _add_selection(shell, 1)
    _add_running(shell)
    shell.set_defaults(follow=None, wrapper=None, sanitize=None, cluster=None, slurm_args=[], one_host=True)
    _add_debug(command("debug", "debug", "run one rank of a launch under gdb or cuda-gdb, while the others run"))
    _add_history(command("history", "history", "show the flakiest and the slowest tests of earlier runs"))
    doctor = command("doctor", "doctor", "check this host or a cluster, and say how to mend it")
    add_project(doctor)
    _add_cluster(doctor, runs=False)
    lock = command("lock", "lock", "pin the packages of [environment] in gpumatrix.lock")
    add_project(lock)
    lock.add_argument(
        "--runtime", type=str.lower, choices=[*ENGINES, "host"], help="where pip chooses; default: in your own image"
    )
    _add_clean(command("clean", "clean", "show what the caches hold, prune them, and remove leftover containers"))
    _add_repro(command("repro", "repro", "repeat a recorded failure"))
    init = command("init", "init", "start a manifest for an existing project")
    init.add_argument("-C", dest="folder", type=_path, metavar="DIR", default=argparse.SUPPRESS, help="the project")
    init.add_argument("--kind", choices=["cmake", "pytest"], help="default: by what the folder holds")
    command("schema", "schema", "print the manifest's JSON Schema")
    _add_matrix(command("matrix", "matrix", "print a GitHub Actions job matrix"))
    _add_report(command("report", "report", "merge results into one report, and fail if any is red or missing"))
    return parser


def _add_listing(parser: argparse.ArgumentParser) -> None:
    _add_selection(parser, "*")
    parser.add_argument("--json", action="store_true")


def _add_history(parser: argparse.ArgumentParser) -> None:
    _add_selection(parser, "*", filters=False)
    parser.add_argument(
        "--limit", type=_checked(count(1, 1000).read), metavar="N", default=10, help="tests in each list; default: 10"
    )
    parser.add_argument("--json", action="store_true")


def _add_debug(parser: argparse.ArgumentParser) -> None:
    _add_selection(parser, 1)
    parser.add_argument("--rank", type=_checked(count(0, MAX_RANKS).read), metavar="N", default=0, help="default: 0")
    _add_running(parser)
    _add_cluster(parser)
    _add_tools(parser, sanitizes=False)


def _add_repro(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("record", metavar="RECORD", help="a run.json, a results folder, a zip, or a GitHub run's URL")
    parser.add_argument("--session", action="append", default=[], help="only this session of the record")
    parser.add_argument("--only", metavar="LAUNCH", action="append", default=[], help="only this launch")
    parser.add_argument("--here", action="store_true", help="use the working tree; exit 125 if it cannot be tested")
    parser.add_argument("--repeat", type=_checked(count(1, 99999).read), metavar="N", default=1, help="run N times")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--shell", action="store_true", help="open the environment instead of running")
    instead.add_argument("--debug", action="store_true", help="open the failed test, on its rank, in a debugger")
    parser.add_argument("-y", "--yes", action="store_true", help="accept the record's diff, image and variables")
    parser.add_argument("--sm", type=_checked(read_sm), help="another SM than the recorded one")
    add_project(parser)
    _add_environment(parser)
    _add_cluster(parser, runs=False)
    _add_tools(parser)
    parser.set_defaults(device=None, timeout_scale=None, out=Path("gpumatrix-results/repro"))


def _add_matrix(parser: argparse.ArgumentParser) -> None:
    _add_selection(parser, "*")
    _add_cluster(parser)
    parser.add_argument("--allow-skips", action="store_true", help="leave out the sessions that need a cluster")
    parser.add_argument("--labels", metavar="LIST", help="runner labels, with {sm}, {gpus} and own axes to fill in")
    parser.add_argument("--runner-gpus", metavar="LIST", help="the GPU counts that runners have, such as 1,4,8")
    parser.add_argument(
        "--shards",
        type=_checked(count(1, MOST_SHARDS).read),
        metavar="N",
        default=1,
        help="up to N jobs for each build",
    )


def _add_report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", type=_path, metavar="DIR", help="results, at any depth")
    parser.add_argument("--expect", metavar="NAMES", action="append", default=[], help="sessions that must be there")
    parser.add_argument("--timings", type=_path, metavar="FILE", help="earlier timings, kept for what did not run now")
    parser.add_argument(
        "--out", type=_path, metavar="DIR", default=Path("gpumatrix-report"), help="default: %(default)s"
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

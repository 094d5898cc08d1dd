"""The options that go with --source: which part of upstream's CI runs, and where the package comes from.

Every command line and `nox -l` load this module, so it needs only the standard library.
"""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import ClassVar, Self

from gpumatrix.argument_types import path
from gpumatrix.errors import UsageError


@dataclass(frozen=True)
class CheckoutOptions:
    title: ClassVar[str] = "a TensorRT-LLM checkout"

    stage: str | None = None
    test: str | None = None
    no_waives: bool = False
    wheel: Path | None = None
    release: str | None = None
    precompiled: bool = False
    build_wheel_args: str | None = None

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        group = parser.add_argument_group("with --source")
        group.add_argument("--stage", metavar="NAME", help="what this stage of upstream's Jenkins runs")
        group.add_argument("--test", metavar="ID", help="one test, function or class, even if waived or in no list")
        group.add_argument("--no-waives", action="store_true", help="also run what upstream's waives.txt skips")
        group.add_argument("--wheel", type=path, metavar="FILE", help="test this wheel, and compile nothing")
        group.add_argument("--release", metavar="VERSION", help="test NVIDIA's release image, and compile nothing")
        group.add_argument(
            "--precompiled",
            type=_binaries_or_nothing,
            nargs="?",
            const="",
            metavar="WHEEL|DIR",
            help="test the checkout's Python over the binaries of a wheel or a built tree; default: NVIDIA's wheel",
        )
        group.add_argument("--build-wheel-args", metavar="WORDS", help="further options of scripts/build_wheel.py")

    @classmethod
    def from_arguments(cls, arguments: Namespace) -> Self:
        if arguments.wheel and arguments.precompiled:
            raise UsageError("--wheel and --precompiled both name a wheel; keep one")
        for name in ("stage", "test", "release"):
            value = getattr(arguments, name)
            if value is not None and not value.strip():
                raise UsageError(f"--{name} is empty; give it a value, or leave it out")
        return cls(
            stage=arguments.stage,
            test=arguments.test,
            no_waives=arguments.no_waives,
            wheel=Path(arguments.precompiled) if arguments.precompiled else arguments.wheel,
            release=arguments.release,
            precompiled=arguments.precompiled is not None,
            build_wheel_args=arguments.build_wheel_args,
        )

    @classmethod
    def from_json(cls, given: Mapping[str, str]) -> Self:
        return cls(
            stage=given.get("stage"),
            test=given.get("test"),
            no_waives="no-waives" in given,
            wheel=Path(given["wheel"]) if "wheel" in given else None,
            release=given.get("release"),
            precompiled="precompiled" in given,
            build_wheel_args=given.get("build-wheel-args"),
        )

    def as_json(self) -> dict[str, str]:
        """Returns the options that are set, by name. A switch has an empty text."""
        given = ((each.name.replace("_", "-"), getattr(self, each.name)) for each in fields(self))
        return {name: "" if value is True else str(value) for name, value in given if value not in (None, False)}

    def arguments(self) -> Iterator[str]:
        """Yields one word for each option. --precompiled has a value too, so that it takes no later word for one."""
        for name, value in self.as_json().items():
            yield f"--{name}" if name == "no-waives" else f"--{name}={value}"

    @property
    def chooses_sessions(self) -> bool:
        return bool(self.stage or self.test)

    @property
    def is_prebuilt(self) -> bool:
        return bool(self.wheel or self.release or self.precompiled)

    def for_repro(self, checkout: Mapping[str, str], package: str | None) -> Self:
        """Returns the options of a record's `checkout`, except for a package that these options name."""
        recorded = self.from_json(checkout)
        if self.stage or self.test or self.no_waives:
            raise UsageError("`repro` takes --stage, --test and --no-waives from the record; narrow it with --only")
        if self.is_prebuilt:
            precompiled = self.precompiled or (recorded.precompiled and bool(self.wheel))
            without_build = replace(recorded, build_wheel_args=self.build_wheel_args)
            return replace(without_build, wheel=self.wheel, release=self.release, precompiled=precompiled)
        if recorded.wheel and not _wheel_on_this_host(checkout):
            raise UsageError(
                f"the recorded run tested {package!r}, and {str(recorded.wheel)!r} is not here; "
                "fetch that wheel, and name it with --wheel"
            )
        return replace(recorded, build_wheel_args=self.build_wheel_args or recorded.build_wheel_args)

    def needing_consent(self, checkout: Mapping[str, str]) -> Iterator[str]:
        """Yields what `for_repro` would take from the record that can run code."""
        if (wheel := _wheel_on_this_host(checkout)) and not self.is_prebuilt:
            yield f"the wheel {wheel!r}"
        if (words := checkout.get("build-wheel-args")) and not (self.is_prebuilt or self.build_wheel_args):
            yield f"the options {words!r} for build_wheel.py"


def _wheel_on_this_host(checkout: Mapping[str, str]) -> str | None:
    wheel = checkout.get("wheel")
    return wheel if wheel and os.path.isabs(wheel) and os.path.exists(wheel) else None


def _binaries_or_nothing(text: str) -> str:
    if text and not text.endswith(".whl") and not os.path.isdir(os.path.expanduser(text)):
        raise ArgumentTypeError(f"{text!r} is no wheel or folder; give one, or put --precompiled after the sessions")
    return text

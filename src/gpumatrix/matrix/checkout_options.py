"""The options that only a checkout takes: which part of its CI runs, and where its package comes from."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

from gpumatrix.errors import UsageError


@dataclass(frozen=True)
class CheckoutOptions:
    stage: str | None = None
    test: str | None = None
    no_waives: bool = False
    wheel: Path | None = None
    release: str | None = None
    precompiled: bool = False

    @property
    def is_prebuilt(self) -> bool:
        return bool(self.wheel or self.release or self.precompiled)

    def as_json(self) -> dict[str, str]:
        """Those that are set, by the option's name. A switch has no text."""
        given = ((each.name.replace("_", "-"), getattr(self, each.name)) for each in fields(self))
        return {name: "" if value is True else str(value) for name, value in given if value not in (None, False)}

    @classmethod
    def from_json(cls, given: Mapping[str, str]) -> Self:
        return cls(
            stage=given.get("stage"),
            test=given.get("test"),
            no_waives="no-waives" in given,
            wheel=Path(given["wheel"]) if "wheel" in given else None,
            release=given.get("release"),
            precompiled="precompiled" in given,
        )

    def arguments(self) -> Iterator[str]:
        """Each is one word. --precompiled has a value too, so that it takes no later word for one."""
        for name, value in self.as_json().items():
            yield f"--{name}" if name == "no-waives" else f"--{name}={value}"


def checkout_options(arguments: Namespace) -> CheckoutOptions:
    """Those of a command line."""
    given = vars(arguments)
    wheel, binaries = given.get("wheel"), given.get("precompiled")
    if wheel and binaries:
        raise UsageError("--wheel and --precompiled both name a wheel; keep one")
    for name in ("stage", "test", "release"):
        if given.get(name) is not None and not given[name].strip():
            raise UsageError(f"--{name} is empty; give it a value, or leave it out")
    return CheckoutOptions(
        stage=given.get("stage"),
        test=given.get("test"),
        no_waives=given.get("no_waives", False),
        wheel=Path(binaries) if binaries else wheel,
        release=given.get("release"),
        precompiled=binaries is not None,
    )

"""Converters for argparse's `type`, which the options of several packages share."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from gpumatrix.errors import UsageError

T = TypeVar("T")


def checked(read: Callable[[str, str], T]) -> Callable[[str], T]:
    """Makes a converter of the function that reads a manifest's value, so that both accept the same."""

    def convert(text: str) -> T:
        try:
            return read(text, "")
        except UsageError as error:
            raise ArgumentTypeError(str(error)) from None

    return convert


def path(text: str) -> Path:
    try:
        Path(text).expanduser()
    except RuntimeError:
        raise ArgumentTypeError(f"{text!r} starts with no known user's home; give the whole path") from None
    return Path(text)


def assignment(text: str) -> tuple[str, str]:
    if not (found := re.fullmatch(r"([^=\s]+)=(.*)", text, re.DOTALL)):
        raise ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return found[1], found[2]

"""Finds a run's secrets, and takes them out of whatever the run reports."""

import json
import os
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from fnmatch import fnmatchcase
from html import escape
from typing import Any, TypeVar, cast
from urllib.parse import quote, quote_plus, unquote

from gpumatrix.store.credentials import is_harmless, is_secret, looks_generated
from gpumatrix.supervisor.scrubber import HIDDEN, Scrubber, tokens_in

T = TypeVar("T")
SHORTEST = 6  # shorter values would blank out ordinary words
# How programs write a text: Python, pytest's ids, JSON, XML, URLs and shells.
_SPELLINGS: tuple[Callable[[str], str], ...] = (
    lambda text: repr(text)[1:-1],
    lambda text: ascii(text)[1:-1],
    lambda text: repr(f'{text}"')[1:-2],
    lambda text: repr(os.fsencode(text))[2:-1],
    lambda text: text.encode("unicode_escape").decode(),
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    lambda text: escape(text),
    lambda text: escape(text, quote=False),
    lambda text: escape(text, quote=False).replace('"', "&quot;"),
    lambda text: escape(text).replace("&#x27;", "&apos;"),
    lambda text: text.replace("'", "'\"'\"'"),
    lambda text: text.replace("'", "'\\''"),
)
# Fields of a record or an event that hold a name from the manifest, or a word or a hash of ours. Programs go by them.
_NEVER_SECRET = {
    *("session", "suite", "axes", "sm", "transport", "family", "runtime", "device", "toolchain", "shard", "versions"),
    *("verdict", "status", "cause", "outcome", "purpose", "kind", "commit", "fingerprint", "activity"),
    "LaunchResult.name",
}


class Secrets(Scrubber):
    """The scrubber for the tokens and passwords among some variables."""

    def __init__(self, *envs: Mapping[str, str], passed: Mapping[str, str] = {}, recorded: Iterable[str] = ()) -> None:
        """Finds the secrets in `envs` and in `passed`, the caller's variables that ranks get.

        `recorded` are globs for the passed variables that are harmless.
        """
        declared = [name for name in passed if any(fnmatchcase(name, glob) for glob in recorded)]
        self._withheld = {
            name: value for name, value in passed.items() if name not in declared and not is_harmless(name, value)
        }
        found = {each for env in envs for name, value in env.items() for each in _secrets_in(name, value)}
        found |= {value for name, value in self._withheld.items() if looks_generated(name, value)}
        super().__init__(each for value in found for each in _forms(value) if len(each) >= SHORTEST)

    def hide_env(self, env: Mapping[str, str]) -> dict[str, str]:
        """Hides the secrets among variables. The caller's keep their values only if those are known to be harmless."""
        hidden = [name for name, value in env.items() if is_secret(name, value) or self._withheld.get(name) == value]
        return {name: self.hide(value) for name, value in env.items()} | dict.fromkeys(hidden, HIDDEN)

    def scrubbed(self, value: T) -> T:
        """Returns a record, an event or a part of one with every text in it scrubbed, however deep it lies."""
        return cast(T, self._scrubbed(value))

    def _scrubbed(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.hide(value)
        if isinstance(value, list | tuple):
            return type(value)(map(self._scrubbed, value)) if self._may_hold_secret(value) else value
        if isinstance(value, Mapping):
            return {self._scrubbed(key): self._scrubbed(each) for key, each in value.items()}
        if not is_dataclass(value) or isinstance(value, type) or not self._may_hold_secret(value):
            return value
        owner = type(value).__name__
        names = [each.name for each in fields(value) if _NEVER_SECRET.isdisjoint([each.name, f"{owner}.{each.name}"])]
        return replace(value, **{name: self._scrubbed(getattr(value, name)) for name in names})

    def _may_hold_secret(self, value: object) -> bool:
        """Searches all the texts in a value together, which is many times quicker than one by one."""
        import msgspec  # late: an error's message needs this module, also before any dependency is installed

        try:
            texts = msgspec.msgpack.encode(value)
        except UnicodeEncodeError:
            return True
        return self.scrub(texts) != texts


def _secrets_in(name: str, value: str) -> Iterator[str]:
    if is_secret(name, value):
        yield value
    for token in tokens_in(value):
        yield from (token, unquote(token), token.partition(":")[2], unquote(token.partition(":")[2]))  # a login


def _forms(value: str) -> set[str]:
    """Returns a value's spellings, and each of its lines. Spellings nest, as where JSON holds a test's id."""
    if len(value) < SHORTEST:
        return set()
    lines = {line.strip() for line in value.splitlines()}
    once = {spell(value) for spell in _SPELLINGS}
    twice = {spell(each) for each in once for spell in _SPELLINGS} if len(lines) == 1 else set()
    raw = os.fsencode(value)
    return {value, *lines, *once, *twice, quote(raw, safe=""), quote_plus(raw), *_in_base64(raw)}


def _in_base64(raw: bytes) -> Iterator[str]:
    """Encodes a value in three ways, since within a longer text, such as a login, it may start at any byte."""
    for skipped in range(3):
        if len(groups := raw[skipped:][: len(raw[skipped:]) // 3 * 3]) >= SHORTEST:
            yield b64encode(groups).decode()

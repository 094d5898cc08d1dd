"""Takes secrets out of text: the values that it is given, pieces of them, and whatever has a token's shape."""

from __future__ import annotations

import os
import re
from typing import Iterable

HIDDEN = "***"
_HIDDEN = HIDDEN.encode()
_END = 6  # so many bytes at either end of a secret lead to a piece of it
_LONG_PIECE = 20  # a shorter piece counts only beside an ellipsis, as where pytest has shortened a value
# How a token starts, and a pattern for the rest of it.
_TOKENS = {
    b"gh": rb"[pousr]_[A-Za-z0-9]{16,}",
    b"github_pat_": rb"\w{16,}",
    b"glpat-": rb"[\w-]{16,}",
    b"hf_": rb"(?![A-Z]?[a-z]{2,20}(?:[A-Z][a-z]{2,20}){2,9}\b)[A-Za-z0-9]{20,}",  # not hf_LlamaForCausalLM
    b"nvapi-": rb"[\w-]{16,}",
    b"AKIA": rb"[A-Z0-9]{16}",
    b"sk-": rb"(?<![a-z]sk-)(?:(?:ant|proj)-[\w-]{32,}|[A-Za-z0-9]{40,})",
    b"xox": rb"[abprs]-[\w-]{16,}",
    b"eyJ": rb"[\w-]{10,1000}\.eyJ[\w-]{10,}\.[\w-]+",
}
# What stands before a secret, and a pattern for the secret.
_LEADS = {
    b"://": rb"(?!git@)[^/\s\"'<>]+(?=@(?!sha256:))",
    b"Bearer ": rb"[\w.~+/=-]{20,}",
    b"hooks.slack.com/": rb"[\w/-]{20,}",
    b"PRIVATE KEY-----": rb"(?:(?:\r?\n|\\n)[A-Za-z0-9+/=]{4,})+",
}
# Each pattern has a group for what stays, and one for the secret. It is tried only on text that holds its key.
_SHAPES = {
    **{start: re.compile(b"()(%s%s)" % (re.escape(start), rest)) for start, rest in _TOKENS.items()},
    **{lead: re.compile(b"(%s)(%s)" % (re.escape(lead), secret)) for lead, secret in _LEADS.items()},
}


class Scrubber:
    def __init__(self, values: Iterable[str] = ()) -> None:
        self.values = sorted(set(values), key=lambda value: (-len(value), value))
        encodings = ((os.fsencode(value), value.encode(errors="surrogatepass")) for value in self.values)
        self._values = list(dict.fromkeys(each for pair in encodings for each in pair))

    def hide(self, text: str) -> str:
        return self.scrub(text.encode(errors="surrogatepass")).decode("utf-8", "surrogatepass") if text else text

    def scrub(self, data: bytes) -> bytes:
        data = self.replace_values(data)
        for value in self._values:
            if len(value) > 2 * _END:
                data = _hide_starts(data, value)
                if value[-_END:] in data:
                    data = _hide_starts(data[::-1], value[::-1])[::-1]
        for key, shape in _SHAPES.items():
            if key in data:
                data = shape.sub(rb"\1" + _HIDDEN, data)
        return data

    def replace_values(self, data: bytes) -> bytes:
        """Hides only whole values, so that data which is still growing can be given again."""
        for value in self._values:
            data = data.replace(value, _HIDDEN)
        return data

    def mask_values(self, data: bytes) -> bytes:
        """Hides values in a binary file, in which nothing may move."""
        for value in self._values:
            data = data.replace(value, b"*" * len(value))
        return data


def tokens_in(text: str) -> list[str]:
    """The parts of the text that have a token's shape."""
    data = os.fsencode(text)
    return [os.fsdecode(found) for key, shape in _SHAPES.items() if key in data for _, found in shape.findall(data)]


def _hide_starts(data: bytes, value: bytes) -> bytes:
    pieces, done = [], 0
    start = data.find(value[:_END])
    while start >= 0:
        end = start + len(os.path.commonprefix([data[start : start + len(value)], value]))  # noqa: RUF071
        while not data[end - 1 : end].isascii() and end < len(data) and not data[end : end + 1].isascii():
            end += 1  # no character is cut in two
        if end - start >= _LONG_PIECE or data.startswith(b"...", end):
            pieces += [data[done:start], _HIDDEN]
            done = end
        start = data.find(value[:_END], max(start + 1, done))
    return b"".join([*pieces, data[done:]]) if pieces else data

"""Reads what an integration test does from its source, by lines: syntax trees would slow every command."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from gpumatrix.tensorrt_llm.checkout import text_of

DEFS = "tests/integration/defs"
# Whatever ends the function before it: a decorator or a definition, at the top of a file or in a class.
_START = re.compile(r"^( {4})?(?:@|(class|def|async def) (\w+))", re.MULTILINE)
_TIMEOUT = re.compile(r"\s*@pytest\.mark\.timeout\((?:timeout=)?(\d{1,6})\b")
_COMMENT = re.compile(r"^\s*#.*", re.MULTILINE)


class SourceFile:
    def __init__(self, text: str) -> None:
        self.text = text
        self.functions: dict[str, str] = defaultdict(str)  # their code, by NAME or CLASS::NAME
        self.timeouts: dict[str, int] = {}  # by the name of a function or a class
        starts = list(_START.finditer(text))
        outer, is_class, timeout = "", False, None
        for start, end in zip(starts, [*(each.start() for each in starts[1:]), len(text)], strict=False):
            indent, kind, name = start.groups()
            code = text[start.start() : end]
            if indent and not is_class:  # within a function
                self.functions[outer] += code
            elif not name:
                timeout = _TIMEOUT.match(code) or timeout
            else:
                outer, is_class = (outer, True) if indent else (name, kind == "class")
                whole = f"{outer}::{name}" if indent else name
                self.functions[whole] = code
                if timeout:
                    self.timeouts[whole], timeout = int(timeout[1]), None


class TestSources:
    def __init__(self, root: Path) -> None:
        self.folder = root / DEFS
        self._files: dict[str, SourceFile] = {}
        self._words: dict[str, frozenset[str]] = {}  # by a function's code

    def file(self, name: str) -> SourceFile:
        if name not in self._files:
            self._files[name] = SourceFile(text_of(self.folder / name) if name.endswith(".py") else "")
        return self._files[name]

    def timeout(self, test: str) -> int | None:
        """Returns the `pytest.mark.timeout` of a test's function, or else of its class."""
        file, _, name = test.partition("[")[0].partition("::")
        timeouts = self.file(file).timeouts
        return timeouts.get(name) or timeouts.get(name.partition("::")[0])

    def code_behind(self, test: str) -> Iterator[str]:
        """Yields a test's code, then that of the helpers and fixtures which it names, then that of theirs."""
        file, _, name = test.partition("[")[0].partition("::")
        own, shared, owner = self.file(file).functions, self.file("conftest.py").functions, name.rpartition("::")[0]
        level, seen = [own.get(name, "")], {name.rpartition("::")[2]}
        while any(level):
            yield _COMMENT.sub("", "\n".join(level))
            words = sorted({word for code in level for word in self._words_of(code)} - seen)
            seen.update(words)
            found = (own.get(f"{owner}::{word}") or own.get(word) or shared.get(word) for word in words)
            level = [code for code in found if code]

    def _words_of(self, code: str) -> frozenset[str]:
        if code not in self._words:
            self._words[code] = frozenset(re.findall(r"\w+", _COMMENT.sub("", code)))
        return self._words[code]

"""The `pytest.mark.timeout` decorators of upstream's integration tests, which go before its CI's default."""

import re
from pathlib import Path

from gpumatrix.tensorrt_llm.checkout import text_of

# Lines, not a syntax tree: some of these files are long enough to slow every command down.
_LINE = re.compile(
    r"^(?:[ \t]*@pytest\.mark\.timeout\((?:timeout=)?(\d{1,6})\b|( {4})?(?:class|def|async def) (\w+))", re.MULTILINE
)


class TimeoutMarks:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._by_file: dict[str, dict[str, int]] = {}

    def seconds(self, test: str) -> int | None:
        """Of its function, or else of its class."""
        file, _, name = test.partition("[")[0].partition("::")
        if file not in self._by_file:
            self._by_file[file] = _read(text_of(self._folder / file) if file.endswith(".py") else "")
        marks = self._by_file[file]
        return marks.get(name) or marks.get(name.partition("::")[0])


def _read(source: str) -> dict[str, int]:
    marks = {}
    outer, pending = "", ""
    for seconds, indent, name in _LINE.findall(source):
        if name and not indent:
            outer = name
        if name and pending:
            marks[f"{outer}::{name}" if indent else name] = int(pending)
        pending = seconds
    return marks

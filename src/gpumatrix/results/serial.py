"""Writes a record as JSON, and reads it back."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from gpumatrix.errors import UsageError
from gpumatrix.results.record import FORMAT, Record
from gpumatrix.store.limits import LARGEST_RESULTS, read_limited


def dump_record(record: Record) -> str:
    def without_none(table: Any) -> dict[str, Any]:
        values = {each.name: getattr(table, each.name) for each in fields(table)}
        return {name: value for name, value in values.items() if value is not None}

    return json.dumps({"format": record.format, **without_none(record)}, default=without_none) + "\n"


def read_record(path: Path) -> Record:
    """Reads a run.json, and raises UsageError where the file is missing, too large or no record."""
    try:
        return load_record(read_limited(path, LARGEST_RESULTS, "fetch it again, or remove it"), path.name)
    except OSError as error:
        raise UsageError(f"{path.name} cannot be read ({error.strerror})") from None


def load_record(text: str | bytes, origin: str) -> Record:
    """Reads a run.json that may come from anywhere: every value is checked against its type."""
    import msgspec

    try:
        # Not msgspec's own parser, which refuses the lone surrogates that stand for bytes in a file's name.
        data = json.loads(text)
        version = data["format"]
        if isinstance(version, int) and version > FORMAT:
            raise UsageError(f"{origin} has format {version}, and this gpumatrix reads {FORMAT}; upgrade gpumatrix")
        return msgspec.convert(data, Record)
    except (msgspec.ValidationError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(f"{origin} is cut off or is no run.json ({error!s:.200}); fetch it again") from None

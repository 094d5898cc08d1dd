"""Reads TOML values into frozen dataclasses, as people type them. The same definition yields the JSON Schema."""

import math
import re
import unicodedata
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Final, Literal

from gpumatrix.errors import UsageError, suggest

Auto = Literal["auto"]
AUTO: Final = "auto"


class Invalid(UsageError):
    def __init__(self, where: str, problem: str) -> None:
        super().__init__(f"{where}: {problem}" if where else problem)


@dataclass(frozen=True)
class ValueType:
    """How a manifest's value is read and checked, and its JSON Schema."""

    read: Callable[[Any, str], Any]
    schema: dict[str, Any]


def key(value_type: ValueType, doc: str, default: Any = MISSING) -> Any:
    """Declares a manifest key. A callable default is a factory."""
    metadata = {"value_type": value_type, "doc": doc}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


def shown(value: Any) -> str:
    text = str(value).lower() if isinstance(value, bool) else repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def _wrong(value: Any, where: str, wanted: str) -> Invalid:
    return Invalid(where, f"{shown(value)} is not valid; write {wanted}")


def _text(value: Any, where: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or "\0" in str(value):
        raise _wrong(value, where, "text in quotes")
    return str(value)


def _filled(value: Any, where: str) -> str:
    if not isinstance(value, str) or not _text(value, where).strip():
        raise _wrong(value, where, "text in quotes that is not empty")
    return value


def _flag(value: Any, where: str) -> bool:
    if isinstance(value, bool | str) and str(value).lower() in ("true", "false"):
        return str(value).lower() == "true"
    raise _wrong(value, where, "true or false")


def _number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _seconds(value: Any, where: str) -> float:
    if not 0 < (number := _number(value)) <= 1e7:
        raise _wrong(value, where, "a number of seconds above 0, such as 300")
    return int(number) if number.is_integer() else number


def _name(value: Any, where: str) -> str:
    name = unicodedata.normalize("NFC", _text(value, where))
    if not re.fullmatch(r"\w[\w.+ -]{0,99}", name) or ".." in name or name.endswith(" "):
        raise _wrong(value, where, "a name of up to 100 letters, digits, '-', '_' and '.', without '/' or '..'")
    return name


def read_sm(value: Any, where: str) -> str:
    """Reads an SM: 90, 9.0, "sm_90" and "SM90" are all "90". A suffix stays, as "90a" is another architecture."""
    found = re.fullmatch(r"(?:sm|compute)?[_ -]?([1-9]\d?)\.?(\d)([af]?)(?:-real)?", str(value).strip().lower())
    if isinstance(value, float) and value >= 50 and value.is_integer():
        return read_sm(int(value), where)
    if not found or int(found[1]) < 3:
        raise _wrong(value, where, 'an SM architecture such as 90, "9.0", "sm_90" or "90a"')
    return "".join(found.groups())


def _pattern(value: Any, where: str) -> str:
    try:
        re.compile(_filled(value, where))
    except (re.error, OverflowError, RecursionError) as error:
        raise _wrong(value, where, f"a regular expression ({error}); a backslash makes a character literal") from None
    return str(value)


def _variable(value: Any, where: str) -> str:
    if not re.fullmatch(r"[^=\0\s]+", str(value)):
        raise _wrong(value, where, "a variable's name, without '=' or spaces")
    return str(value)


TEXT = ValueType(_text, {"type": ["string", "number"]})
FILLED = ValueType(_filled, {"type": "string", "minLength": 1})
FLAG = ValueType(_flag, {"type": "boolean"})
SECONDS = ValueType(_seconds, {"type": "number", "exclusiveMinimum": 0})
NAME = ValueType(_name, {"type": ["string", "integer"], "pattern": r"^(?!.*\.\.)[^/]+$"})
LOWER_NAME = ValueType(lambda value, where: _name(value, where).lower(), NAME.schema)
SM = ValueType(read_sm, {"type": ["string", "number"]})
PATTERN = ValueType(_pattern, {"type": "string", "minLength": 1})
VARIABLE = ValueType(_variable, {"type": "string"})
SETTING = ValueType(
    lambda value, where: str(value).lower() if isinstance(value, bool) else _text(value, where),
    {"type": ["string", "number", "boolean"]},
)


def count(least: int, most: int) -> ValueType:
    def read(value: Any, where: str) -> int:
        number = _number(value)
        if not (least <= number <= most and number.is_integer()):
            raise _wrong(value, where, f"a whole number from {least} to {most}")
        return int(number)

    return ValueType(read, {"type": "integer", "minimum": least, "maximum": most})


def choice(*choices: str) -> ValueType:
    def read(value: Any, where: str) -> str:
        if str(value).lower() not in choices:
            raise Invalid(where, f"{shown(value)} is not valid; {suggest(str(value), choices)}")
        return str(value).lower()

    return ValueType(read, {"enum": list(choices)})


def or_exactly(special: object, value_type: ValueType) -> ValueType:
    def read(value: Any, where: str) -> Any:
        return value if type(value) is type(special) and value == special else value_type.read(value, where)

    return ValueType(read, {"anyOf": [value_type.schema, {"const": special}]})


def or_auto(value_type: ValueType) -> ValueType:
    def read(value: Any, where: str) -> Any:
        try:
            return AUTO if str(value).lower() == AUTO else value_type.read(value, where)
        except Invalid as error:
            raise Invalid("", f'{error}, or "{AUTO}"') from None

    return ValueType(read, {"anyOf": [value_type.schema, {"const": AUTO}]})


def many(value_type: ValueType, least: int = 0) -> ValueType:
    """Makes the type of a list. A single value stands for a list of one."""

    def read(value: Any, where: str) -> tuple[Any, ...]:
        if not isinstance(value, list):
            return (value_type.read(value, where),)
        if len(value) < least:
            raise Invalid(where, "the list is empty; give at least one value")
        return tuple(value_type.read(each, f"{where}[{index}]") for index, each in enumerate(value))

    return ValueType(
        read, {"anyOf": [value_type.schema, {"type": "array", "items": value_type.schema, "minItems": least}]}
    )


def _entries(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _wrong(value, where, "a table, such as { key = value }")
    return value


def mapping(keys: ValueType, values: ValueType) -> ValueType:
    def read(value: Any, where: str) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for raw, each in _entries(value, where).items():
            if (name := keys.read(raw, where)) in result:
                raise Invalid(where, f"{raw!r} is declared twice; remove or rename one")
            result[name] = values.read(each, f"{where}.{raw}")
        return result

    return ValueType(read, {"type": "object", "additionalProperties": values.schema})


def toml_name(attribute: str) -> str:
    return attribute.rstrip("_").replace("_", "-")


def table(cls: type) -> ValueType:
    """Makes the type of a table, whose keys are the fields of a dataclass that were declared with `key`."""
    known = {toml_name(each.name): each for each in fields(cls) if each.metadata}
    required = [name for name, each in known.items() if each.default is MISSING and each.default_factory is MISSING]

    def read(value: Any, where: str) -> Any:
        values = {}
        for name, each in _entries(value, where).items():
            if name not in known:
                raise Invalid(where, f"unknown key {shown(name)}; {suggest(name, known)}")
            values[known[name].name] = known[name].metadata["value_type"].read(each, f"{where}.{name}".lstrip("."))
        for name in required:
            if name not in value:
                raise Invalid(where, f"the key {name!r} is missing; add it. {known[name].metadata['doc']}")
        return cls(**values)

    keys = {
        name: {"description": each.metadata["doc"], **each.metadata["value_type"].schema}
        for name, each in known.items()
    }
    return ValueType(read, {"type": "object", "properties": keys, "required": required, "additionalProperties": False})

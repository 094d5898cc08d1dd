"""Recognises, in a failure's words, the errors that ruin a CUDA context: by name, text or number."""

import re

from gpumatrix.frameworks import Framework
from gpumatrix.frameworks.base import Operand
from gpumatrix.supervisor.tools.cuda_errors import BY_NUMBER, FatalError

_SUCCESS = re.compile(r"\b(cudaSuccess|CUDA_SUCCESS)$")
_CALL = re.compile(r"\bcu(da)?[A-Z]\w*\(")
_NUMBER = re.compile(
    r"\b(?:cuda|cu)[ _]?(?:runtime |driver |api )?(?:error|failure|status|result)(?:_t)?"
    r"\W{1,3}(?:code\W{1,3})?(\d{3})\b",
    re.IGNORECASE,
)
_LIKELY = re.compile(r"cu|CU|Cu|illegal|launch|device-side")  # spares the rest for most failures


def _in_words(error: FatalError) -> re.Pattern[str]:
    """A text that could as well be about the host counts only after the word CUDA."""
    is_plain = re.search("illegal memory|launch|device-side|global/shared", error.text)
    text = re.escape(error.text) if is_plain else rf"(?i:cuda).{{0,200}}{re.escape(error.text)}"
    return re.compile(rf"\bcudaError{error.runtime_name}\b|\bCUDA_ERROR_{error.driver_name}\b|{text}")


_PATTERNS = {error.kind: _in_words(error) for error in BY_NUMBER.values()}


def fatal_error_in(text: str, framework: Framework) -> str | None:
    """Its kind. An error that a test has only expected, or a number that is nothing of CUDA's, is none."""
    if not _LIKELY.search(text):
        return None
    comparisons, rest = framework.comparisons(text)
    for left, right in comparisons:
        if kind := _returned(left, right) or _returned(right, left):
            return kind
    return _named(rest)


def _returned(actual: Operand, other: Operand) -> str | None:
    """By a call that was meant to succeed."""
    if not (_SUCCESS.search(other.code) or (_CALL.search(actual.code) and other.value in ("0", '"no error"'))):
        return None
    if actual.value.isdecimal():
        return _numbered(actual.value)
    return _named(f"CUDA {actual.value}")


def _named(text: str) -> str | None:
    """The first, since it causes the others."""
    places = [(found.end(), kind) for kind, pattern in _PATTERNS.items() if (found := pattern.search(text))]
    places += [(found.end(), kind) for found in _NUMBER.finditer(text) if (kind := _numbered(found[1]))]
    return min(places)[1] if places else None


def _numbered(number: str) -> str | None:
    error = BY_NUMBER.get(int(number[:20]))
    return error.kind if error else None

"""Recognises, in a failure's words, the errors that ruin a CUDA context: by name, text or number."""

import re
from functools import cache

from gpumatrix.frameworks.base import Framework, Operand
from gpumatrix.supervisor.sanitizers.cuda_errors import BY_NUMBER, FatalError

_SUCCESS = re.compile(r"\b(cudaSuccess|CUDA_SUCCESS)\b")
_CALL = r"\bcu(?:da)?[A-Z]\w*\("
_ERROR_TYPE = re.compile(r"\(of type (cudaError|CUresult)")
_CODE = r"(\d{3})\b(?!\.\d)"
# The ways in which a message says that a number is CUDA's error.
_NUMBERS = [
    re.compile(pattern)
    for pattern in (
        r"(?i:\bcuda ?(?:runtime |driver |api ?|call )?(?:error|failure|failed)(?: at \S+)?\W{1,3}(?:code\W{1,3})?)"
        + _CODE,
        rf"{_CALL}.{{0,200}}?\) (?:failed|returned)\D{{0,20}}{_CODE}",
        rf"(?:cudaSuccess|CUDA_SUCCESS)\b.{{0,80}}?(?:\(|actual: )(?:0 vs\.? )?{_CODE}(?: vs\.? 0|\)|$)",
    )
]
# Spares most failures the rest.
_LIKELY = re.compile("|".join(["(?i:cu|gpu)", *(re.escape(error.text) for error in BY_NUMBER.values())]))


@cache
def _in_words(error: FatalError) -> re.Pattern[str]:
    """A text that could as well be about the host counts only after the word CUDA or GPU."""
    text = re.escape(error.text)
    if error.is_vague:
        text = rf"(?i:cuda|gpu).{{0,200}}(?<!of )(?<!to )(?<!within )(?<!on ){text}"  # UBSan has those words before it
    return re.compile(rf"\bcudaError{error.runtime_name}\b|\bCUDA_ERROR_{error.driver_name}\b|{text}")


def fatal_error_in(text: str, framework: Framework) -> str | None:
    """Returns the kind of fatal CUDA error that the text tells of.

    An error that a test only expected does not count.
    """
    if not _LIKELY.search(text):
        return None
    comparisons, rest = framework.comparisons(text)
    for left, right in comparisons:
        if kind := _returned(left, right) or _returned(right, left):
            return kind
    return _named(rest)


def _returned(actual: Operand, other: Operand) -> str | None:
    """Returns the kind of fatal error that a call returned when it was meant to succeed."""
    is_cudas = re.search(_CALL, actual.code) or _ERROR_TYPE.search(actual.value)
    if not (_SUCCESS.search(other.code) or (is_cudas and other.value in ("0", '"no error"'))):
        return None
    number = re.match(r"\d{1,9}\b", actual.value)
    return _numbered(number[0]) if number else _named(f"CUDA {actual.value}")


def _named(text: str) -> str | None:
    """Returns the kind of the first error that the text names, since that one causes the others."""
    places = [(found.end(), error.kind) for error in BY_NUMBER.values() if (found := _in_words(error).search(text))]
    numbers = (found for pattern in _NUMBERS for found in pattern.finditer(text))
    places += [(found.end(), kind) for found in numbers if (kind := _numbered(found[1]))]
    return min(places)[1] if places else None


def _numbered(number: str) -> str | None:
    error = BY_NUMBER.get(int(number))
    return error.kind if error else None

"""Tells from a variable's name and value whether it is a secret, or is known to be harmless."""

import os
import re

_SECRET_NAME = re.compile(
    r"(TOKENS?|SECRETS?|PASSWORDS?|PASSWD|PASSPHRASE|CREDENTIALS?|(API|ACCESS|PRIVATE|SECRET)KEY|WEBHOOK)(_|\d*$)"
    r"|(^|_)(KEY|PAT|CREDS|COOKIE|BEARER|JWT|DSN|CONNECTION_STRING|AUTHORIZATION)(_|\d*$)|(^|_)(PASS|AUTH|PW)\d*$|_PWD(_|$)",
    re.IGNORECASE,
)
# The settings of the libraries that ranks use.
_SETTING_NAME = re.compile(
    r"(NCCL|UCX|UCC|NVSHMEM|GLOO|FI|OMP|MKL|CUDA|CUBLAS|CUDNN|TORCH|PYTORCH|(OMPI|PMIX|PRTE)_MCA|MPIR_CVAR|HYDRA)_.*"
    r"|[A-Z]+SAN_OPTIONS|LANG|LC_\w+|TZ"
)
_SWITCH = re.compile(r"|[01]|true|false|yes|no|on|off", re.IGNORECASE)
_SMALL_NUMBER = re.compile(r"-?\d{1,3}(\.\d{1,3})?")
_RANDOM_WORD = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{20,}")
_NAME_OF_A_HASH = re.compile(r"(SHA\d*|COMMIT|HASH|DIGEST|REVISION|REF)$", re.IGNORECASE)


def has_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def is_secret(name: str, value: str) -> bool:
    is_a_file = value.startswith("/") and os.path.exists(value)
    is_a_count = value.isdecimal() and "TOKEN" in name.upper() and len(value) < 10  # as of a model's tokens
    return has_secret_name(name) and not is_a_file and not is_a_count and not _SWITCH.fullmatch(value)


def is_harmless(name: str, value: str) -> bool:
    """Whether the variable is a library's setting, a switch or a small number."""
    is_listed = _SETTING_NAME.fullmatch(name) or _SWITCH.fullmatch(value) or _SMALL_NUMBER.fullmatch(value)
    return bool(is_listed) and not is_secret(name, value)


def looks_generated(name: str, value: str) -> bool:
    """Whether the value looks random, as a key does, whatever its variable is called."""
    return not value.startswith("/") and not _NAME_OF_A_HASH.search(name) and bool(_RANDOM_WORD.search(value))

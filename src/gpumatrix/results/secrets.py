"""Keeps tokens and passwords out of all that gpumatrix writes."""

import os
import re
from collections.abc import Mapping

HIDDEN = "***"

_SECRET_NAME = re.compile(r"(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|APIKEY)(_|$)|(^|_)(KEY|PASS|PAT|AUTH)$", re.I)
_URL_LOGIN = re.compile(r"://([^/@\s]+)@")
_TOKEN = re.compile(r"\b(?:gh[pousr]_|github_pat_|hf_|nvapi-|glpat-|AKIA)[\w-]{16,}")


class Secrets:
    """The tokens and passwords among some variables, and their removal from whatever we write."""

    def __init__(self, *envs: Mapping[str, str]) -> None:
        pairs = [pair for env in envs for pair in env.items()]
        found = {value for name, value in pairs if _is_secret(name, value)}
        for _, value in pairs:
            for login in _URL_LOGIN.findall(value):
                found |= {login, login.rpartition(":")[2]}
            found.update(_TOKEN.findall(value))
        # Very short values would blank out ordinary words.
        self.values = sorted((value for value in found if len(value) >= 6), key=len, reverse=True)

    def hide(self, text: str) -> str:
        for value in self.values:
            text = text.replace(value, HIDDEN)
        return _TOKEN.sub(HIDDEN, _URL_LOGIN.sub(f"://{HIDDEN}@", text))

    def hide_env(self, env: Mapping[str, str]) -> dict[str, str]:
        return {name: HIDDEN if _is_secret(name, value) else self.hide(value) for name, value in env.items()}


def _is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not (value.startswith("/") and os.path.exists(value))

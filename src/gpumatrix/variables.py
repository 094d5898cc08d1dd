"""Which of the caller's variables go where, and which values are secret."""

import os
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

HIDDEN = "***"

# They drop or reorder tests without a word, so they reach a rank only from the manifest or --env.
TEST_SELECTORS = ("GTEST_*", "TEST_TOTAL_SHARDS", "TEST_SHARD_*", "TESTBRIDGE_TEST_ONLY", "XML_OUTPUT_FILE", "PYTEST_*")
# We set these for each launch. Another MPI job's identity would make mpirun refuse to start.
OURS = (
    "CUDA_VISIBLE_DEVICES",
    "GPUMATRIX_*",
    "TMPDIR",
    "PATH",
    "HOME",
    "OMPI_COMM_WORLD_*",
    "PMIX_RANK",
    "PMIX_SERVER*",
)
PROXIES = tuple(each for name in ("http", "https", "all", "no") for each in (f"{name}_proxy", f"{name}_proxy".upper()))
DOWNLOADS = (*PROXIES, "PIP_*INDEX*", "PIP_TRUSTED_HOST", "PIP_*TIMEOUT", "UV_*INDEX*", "CONDA_CHANNEL_ALIAS", "HF_*")
CA_BUNDLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT", "GIT_SSL_CAINFO")

_SECRET_NAME = re.compile(r"(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|APIKEY)(_|$)|(^|_)(KEY|PASS|PAT|AUTH)$", re.I)
_URL_LOGIN = re.compile(r"://([^/@\s]+)@")
_TOKEN = re.compile(r"\b(?:gh[pousr]_|github_pat_|hf_|nvapi-|glpat-|AKIA)[\w-]{16,}")


def matching(env: Mapping[str, str], globs: Iterable[str], without: Iterable[str] = ()) -> dict[str, str]:
    wanted, unwanted = tuple(globs), tuple(without)
    return {
        name: value
        for name, value in env.items()
        if any(fnmatchcase(name, glob) for glob in wanted) and not any(fnmatchcase(name, glob) for glob in unwanted)
    }


def ca_bundle() -> str | None:
    """The file of certificates that this host trusts."""
    system = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
    return next((path for path in (*map(os.environ.get, CA_BUNDLES), *system) if path and os.path.isfile(path)), None)


def download_settings(bundle: str | None) -> dict[str, str]:
    """What builds and prepare steps need to reach the package indexes that the caller reaches."""
    import configparser

    config = configparser.ConfigParser(interpolation=None)
    files = ("/etc/pip.conf", "~/.pip/pip.conf", "~/.config/pip/pip.conf", os.environ.get("PIP_CONFIG_FILE", ""))
    try:
        config.read(map(os.path.expanduser, files))
    except (configparser.Error, UnicodeError):
        config.clear()
    keys = [key for key in ("index-url", "extra-index-url", "trusted-host") if config.has_option("global", key)]
    from_pip = {f"PIP_{key.upper().replace('-', '_')}": config["global"][key] for key in keys}
    return from_pip | matching(os.environ, DOWNLOADS) | dict.fromkeys(CA_BUNDLES if bundle else (), bundle or "")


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

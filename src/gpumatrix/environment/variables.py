"""Picks the caller's variables and settings that downloads need."""

import os
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import unquote, urlparse

from gpumatrix.store.credentials import is_secret

PROXIES = tuple(each for name in ("http", "https", "all", "no") for each in (f"{name}_proxy", f"{name}_proxy".upper()))
DOWNLOADS = (*PROXIES, "PIP_*INDEX*", "PIP_TRUSTED_HOST", "PIP_*TIMEOUT", "UV_*INDEX*", "CONDA_CHANNEL_ALIAS", "HF_*")
CA_BUNDLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT", "GIT_SSL_CAINFO")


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


def local_indexes(options: Iterable[str]) -> list[Path]:
    """The folders in which these options, and the caller's settings, have pip look for packages."""
    settings = matching(download_settings(None) | dict(os.environ), ["PIP_*INDEX_URL", "PIP_FIND_LINKS"])
    words = re.split(r"[\s=]+", " ".join([*settings.values(), *options]))
    paths = [unquote(urlparse(word).path) if word.startswith("file:") else word for word in words]
    return [Path(path) for path in paths if path.startswith("/")]


def download_settings(bundle: str | None) -> dict[str, str]:
    """The variables that builds and prepare steps need to reach the package indexes that the caller reaches.

    A login in an index's or a proxy's address is part of that. A token, such as HF_TOKEN, is not.
    """
    import configparser

    config = configparser.ConfigParser(interpolation=None)
    files = ("/etc/pip.conf", "~/.pip/pip.conf", "~/.config/pip/pip.conf", os.environ.get("PIP_CONFIG_FILE", ""))
    try:
        config.read(map(os.path.expanduser, files))
    except (configparser.Error, UnicodeError):
        config.clear()
    settings = {}
    for key in ("index-url", "extra-index-url", "trusted-host"):
        if config.has_option("global", key):
            settings[f"PIP_{key.upper().replace('-', '_')}"] = config["global"][key]
    settings |= {name: value for name, value in matching(os.environ, DOWNLOADS).items() if not is_secret(name, value)}
    if bundle:
        settings |= dict.fromkeys(CA_BUNDLES, bundle)
    return settings

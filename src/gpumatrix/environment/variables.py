"""The caller's variables and settings that downloads need."""

import os
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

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


def download_settings(bundle: str | None) -> dict[str, str]:
    """What builds and prepare steps need to reach the package indexes that the caller reaches."""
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
    settings |= matching(os.environ, DOWNLOADS)
    if bundle:
        settings |= dict.fromkeys(CA_BUNDLES, bundle)
    return settings

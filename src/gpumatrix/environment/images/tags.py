"""Asks a registry which image a tag names now."""

import json
import os
import re
from base64 import b64decode
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import requests
from docker.auth import INDEX_NAME, resolve_repository_name
from docker.errors import InvalidRepository
from docker.utils import parse_repository_tag

from gpumatrix.store.paths import cache, digest, read_state, write_whole

_TIMEOUT = 5  # seconds
_MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)


def current_digest(image: str) -> tuple[str, bool]:
    """Returns a tag's digest, and whether the registry said so now. Otherwise it is the last one known."""
    memo = cache() / "state" / f"tag-{digest(image)}.json"
    with suppress(requests.RequestException, InvalidRepository, ValueError, KeyError):
        found = _ask_registry(image)
        write_whole(memo, json.dumps({"digest": found}))
        return found, True
    return str(read_state(memo).get("digest", "")), False


def _ask_registry(image: str) -> str:
    name, tag = parse_repository_tag(image)
    registry, repository = resolve_repository_name(name)
    login = _login(registry)
    if registry == INDEX_NAME:
        registry, repository = "registry-1.docker.io", repository if "/" in repository else f"library/{repository}"
    is_plain = re.match(r"(localhost|127\.0\.0\.1)(:|$)", registry) or os.environ.get("APPTAINER_NOHTTPS")
    url = f"{'http' if is_plain else 'https'}://{registry}/v2/{repository}/manifests/{tag or 'latest'}"
    headers = {"Accept": ", ".join(_MANIFEST_TYPES)}
    answer = requests.head(url, headers=headers, auth=login, timeout=_TIMEOUT)  # HEAD counts towards no rate limit
    challenge = answer.headers.get("WWW-Authenticate", "")
    if answer.status_code == 401 and challenge.startswith("Bearer"):
        headers["Authorization"], login = f"Bearer {_token(challenge, repository, login)}", None
        answer = requests.head(url, headers=headers, timeout=_TIMEOUT)
    answer.raise_for_status()
    if found := answer.headers.get("Docker-Content-Digest"):
        return found
    answer = requests.get(url, headers=headers, auth=login, timeout=_TIMEOUT)
    answer.raise_for_status()
    return f"sha256:{sha256(answer.content).hexdigest()}"


def _token(challenge: str, repository: str, login: tuple[str, str] | None) -> str:
    fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
    query = {"service": fields.get("service", ""), "scope": f"repository:{repository}:pull"}
    granted = requests.get(fields["realm"], query, auth=login, timeout=_TIMEOUT).json()
    return str(granted.get("token") or granted["access_token"])


def _login(registry: str) -> tuple[str, str] | None:
    """The login that Apptainer would use: from its variables, `apptainer registry login` or `docker login`."""
    if user := os.environ.get("APPTAINER_DOCKER_USERNAME"):
        return user, os.environ.get("APPTAINER_DOCKER_PASSWORD", "")
    for name in (".apptainer/docker-config.json", ".docker/config.json"):
        for address, entry in read_state(Path.home() / name).get("auths", {}).items():
            host = address.removeprefix("https://").partition("/")[0].removeprefix("index.")
            if host == registry and entry.get("auth"):
                user, _, password = b64decode(entry["auth"]).decode().partition(":")
                return user, password
    return None

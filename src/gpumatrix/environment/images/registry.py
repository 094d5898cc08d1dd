"""Pulls images with the caller's logins, says why a pull failed, and asks which image a tag names now."""

import json
import os
import re
import subprocess
from base64 import b64decode
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from netrc import NetrcParseError, netrc
from pathlib import Path
from typing import Any

import requests
from docker.auth import INDEX_NAME, AuthConfig, load_config, resolve_repository_name
from docker.credentials.errors import StoreError
from docker.errors import APIError, DockerException, InvalidRepository, NotFound
from docker.utils import parse_repository_tag

import docker
from gpumatrix.errors import BuildFailed, find_remedy
from gpumatrix.store.paths import cache, digest, read_state, write_whole

# The last two are what the SDK makes of a helper that prints nonsense.
_HELPER_ERRORS = (DockerException, StoreError, OSError, ValueError, KeyError)
_NO_ANSWER = re.compile(
    r"dial tcp|proxyconnect|no such host|connection (refused|reset)|network is unreachable|timeout|deadline exceeded"
    r"|Could not resolve|Failed to connect|CONNECT tunnel failed|SSL certificate problem"  # curl's, for Enroot
    r'|x509:|": (Forbidden|EOF|Bad Gateway|Service Unavailable|Proxy Authentication Required)',
    re.IGNORECASE,
)
_REMEDIES = {
    r"toomanyrequests|rate limit|Too Many Requests": "wait, or raise the registry's limit with `docker login`",
    r"unauthorized|authentication required|no basic auth|denied": "check the name, and log in with `docker login`",
    r"manifest unknown|not found|invalid reference": "check its name and tag",
}
_TIMEOUT = 5  # seconds
_MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)


class NoRegistry(BuildFailed):
    """No registry answers at all. One that refuses is another matter."""


class Logins(AuthConfig):
    """The caller's registry logins, less those of a broken credential helper, since most images need none."""

    def __init__(self) -> None:
        super().__init__(load_config())
        self.broken: str | None = None

    def resolve_authconfig(self, registry: str | None = None) -> Any:
        try:
            return super().resolve_authconfig(registry)
        except _HELPER_ERRORS as error:
            self._note(self.get_credential_store(registry), error)
            return None

    def get_all_credentials(self) -> Any:
        with suppress(*_HELPER_ERRORS):
            return super().get_all_credentials()  # type: ignore[no-untyped-call]
        logins = {registry: self.resolve_authconfig(registry) for registry in (*self.auths, *self.cred_helpers)}
        return {registry: login for registry, login in logins.items() if login}

    def _note(self, helper: str | None, error: Exception) -> None:
        if not self.broken:
            self.broken = f"the credential helper docker-credential-{helper} is broken"
            print(f"{self.broken} ({error.__cause__ or error}); going on without its logins", flush=True)


def log_in(api: docker.APIClient) -> Logins:
    """Gives the client our Logins. The SDK has no public way to take them."""
    api._auth_configs = logins = Logins()  # type: ignore[attr-defined]
    return logins


def error_in(entry: dict[str, Any]) -> str | None:
    """Returns the failure that an entry of the daemon's stream reports. The key `error` is on its way out."""
    return (entry.get("errorDetail") or {}).get("message") or entry.get("error")


def remedy(error: str, logins: Logins) -> str | None:
    """The remedy for a failed pull, which may be a build's."""
    found = find_remedy(_REMEDIES, error, re.IGNORECASE)
    if found and logins.broken:
        return f"{logins.broken}: mend it, or take it out of ~/.docker/config.json; or {found}"
    return found


def pull_if_missing(api: docker.APIClient, tag: str) -> None:
    with suppress(NotFound):
        api.inspect_image(tag)
        return
    print(f"pulling {tag}", flush=True)
    logins = log_in(api)
    if not (error := _pull(api, tag)):
        return
    message = f"cannot pull image {tag!r}: {error}"
    if _NO_ANSWER.search(error):
        raise NoRegistry(f"{message}; check the name, and the network and proxy of the Docker daemon")
    raise BuildFailed(f"{message}; {remedy(error, logins) or 'check the name and `docker login`'}")


def pull_with(argv: list[str], message: str, env: Mapping[str, str] | None = None) -> None:
    """Runs the command of another engine that pulls, and shows what it says."""
    line = ""
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", env=env) as pulling:
        assert pulling.stdout
        for output in pulling.stdout:
            print(output, end="", flush=True)
            line = output.strip() or line
    if pulling.returncode:
        raise NoRegistry(message) if _NO_ANSWER.search(line) else BuildFailed(message)


def _pull(api: docker.APIClient, tag: str) -> str | None:
    try:
        for entry in api.pull(tag, stream=True, decode=True):
            if error := error_in(entry):
                return error
            if not entry.get("progressDetail"):  # that comes many times a second
                print(entry.get("id", ""), entry.get("status", ""), flush=True)
    except APIError as error:
        return str(error.explanation)
    return None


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
    """The login from Apptainer's variables, `apptainer registry login`, `docker login` or Enroot's credentials."""
    if user := os.environ.get("APPTAINER_DOCKER_USERNAME"):
        return user, os.environ.get("APPTAINER_DOCKER_PASSWORD", "")
    for name in (".apptainer/docker-config.json", ".docker/config.json"):
        for address, entry in read_state(Path.home() / name).get("auths", {}).items():
            host = address.removeprefix("https://").partition("/")[0].removeprefix("index.")
            if host == registry and entry.get("auth"):
                user, _, password = b64decode(entry["auth"]).decode().partition(":")
                return user, password
    of_enroot = Path(os.environ.get("ENROOT_CONFIG_PATH") or Path.home() / ".config/enroot", ".credentials")
    with suppress(OSError, NetrcParseError):
        if found := netrc(of_enroot).authenticators(registry.partition(":")[0]):
            return found[0], os.path.expandvars(found[2])
    return None

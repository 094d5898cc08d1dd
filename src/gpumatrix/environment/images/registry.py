"""Pulls images with the caller's logins, and says why a pull failed."""

import re
import subprocess
from contextlib import suppress
from typing import Any

from docker.auth import AuthConfig, load_config
from docker.credentials.errors import StoreError
from docker.errors import APIError, DockerException, NotFound

import docker
from gpumatrix.errors import BuildFailed, find_remedy

# The last two are what the SDK makes of a helper that prints nonsense.
_HELPER_ERRORS = (DockerException, StoreError, OSError, ValueError, KeyError)
_NO_ANSWER = re.compile(
    r"dial tcp|proxyconnect|no such host|connection (refused|reset)|network is unreachable|timeout|deadline exceeded"
    r'|x509:|": (Forbidden|EOF|Bad Gateway|Service Unavailable|Proxy Authentication Required)',
    re.IGNORECASE,
)
_REMEDIES = {
    r"toomanyrequests|rate limit|Too Many Requests": "wait, or raise the registry's limit with `docker login`",
    r"unauthorized|authentication required|no basic auth|denied": "check the name, and log in with `docker login`",
    r"manifest unknown|not found|invalid reference": "check its name and tag",
}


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


def pull_with(argv: list[str], message: str) -> None:
    """Runs the command of another engine that pulls, and shows what it says."""
    line = ""
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace") as pulling:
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

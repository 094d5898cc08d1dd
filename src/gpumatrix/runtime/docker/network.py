"""The network that Docker gives to launches."""

from contextlib import suppress

from docker.errors import APIError

import docker
from gpumatrix.environment.images.docker_client import LABEL
from gpumatrix.runtime.base import NO_NETWORK

NAME = "gpumatrix"
_HOST_HAS_NO_ADDRESS = {"com.docker.network.bridge.inhibit_ipv4": "true"}
_CONTAINERS_ARE_APART = {"com.docker.network.bridge.enable_icc": "false"}  # it needs the daemon's firewall


def own_network(api: docker.APIClient) -> str:
    """A network mode with no route out. If possible it has an interface besides loopback, which UCX needs to spawn."""
    for options in (_HOST_HAS_NO_ADDRESS | _CONTAINERS_ARE_APART, _HOST_HAS_NO_ADDRESS):
        if found := _find(api):
            return found
        with suppress(APIError):  # another run may have been quicker
            api.create_network(NAME, "bridge", options, check_duplicate=True, internal=True, labels={LABEL: ""})
    return _find(api) or NO_NETWORK


def _find(api: docker.APIClient) -> str | None:
    ours = api.networks(filters={"label": LABEL})
    return next((each["Id"] for each in ours if each["Name"] == NAME and each["Internal"]), None)

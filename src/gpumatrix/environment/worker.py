"""The child process in which an environment is made."""

import json
import sys
from collections.abc import Awaitable, Callable
from importlib import import_module
from typing import Any

from gpumatrix.errors import GpumatrixError, from_os_error

ERROR = "gpumatrix error: "

# Runs `module:function` of gpumatrix with a JSON argument on the host, as a step that can be cancelled.
Worker = Callable[[str, str, dict[str, Any]], Awaitable[None]]


def main() -> None:
    """Calls `module:function`, the first argument, with the keywords that the second has as JSON."""
    module, function = sys.argv[1].split(":")
    try:
        try:
            getattr(import_module(module), function)(**json.loads(sys.argv[2]))
        except OSError as error:
            raise from_os_error(error) from None
    except GpumatrixError as error:
        print(f"{ERROR}{' '.join(str(error).split())}")
        sys.exit(error.exit_code)

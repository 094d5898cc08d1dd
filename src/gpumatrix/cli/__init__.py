"""The entry point, and the one place where an error becomes a message and an exit code."""

import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from gpumatrix.cli.arguments import build_parser
from gpumatrix.cli.streams import open_closed_streams
from gpumatrix.errors import ExitCode, GpumatrixError, from_os_error
from gpumatrix.store.account import complete_environment


def execute(argv: Sequence[str]) -> int:
    try:
        open_closed_streams()
        complete_environment()
        arguments = build_parser().parse_args(argv)
        # Imported late, so that listing does not wait for what running needs.
        return int(import_module(f"gpumatrix.cli.commands.{arguments.module}").main(arguments))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except MemoryError:
        print_error("gpumatrix ran out of memory; raise its limit (`ulimit -v`), or give it fewer or smaller files")
        return ExitCode.ENVIRONMENT
    except (GpumatrixError, OSError) as error:
        known = from_os_error(error) if isinstance(error, OSError) else error
        print_error(str(known))
        return known.exit_code


def print_error(message: str) -> None:
    from gpumatrix.reports import errors  # late, as above

    errors.print_error(message)


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.set_threshold(100_000)  # collecting every 700 objects costs a tenth of the time of the imports
    code = execute(sys.argv[1:])
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(code)  # a thread may still be waiting for a Docker daemon that has stopped answering

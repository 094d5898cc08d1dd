"""Runs the `main` of a module of this folder, as a script: run.py MODULE ARGUMENTS..."""

import os
import sys


def _load(module: str) -> "object":
    """The folder's modules stay out of sight, since the program may have others of their names."""
    if not sys.pycache_prefix:  # as under -I
        sys.pycache_prefix = os.environ.get("PYTHONPYCACHEPREFIX") if module == "stand_in" else None
    sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    try:
        return __import__(f"warm.{module}", fromlist=["main"]).main
    finally:
        del sys.path[0]
        for name in [name for name in sys.modules if name.partition(".")[0] == "warm"]:
            del sys.modules[name]


_load(sys.argv.pop(1))()  # type: ignore[operator]

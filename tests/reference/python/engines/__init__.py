"""Chooses the engine that the model suites run on.

The manifest sets three variables, and workers inherit them:

SUITE_ENGINE  `torch` (the default) or `tensorrt_llm`.
SUITE_MODELS  The folder given with `--models`.
SUITE_CACHE   A lasting, writable folder for downloads, miniatures and saved engines.
"""

import functools
import importlib
import os
import tempfile
from pathlib import Path

from engines.interface import Engine

# Each module defines `create() -> Engine`, and leaves its heavy imports until they are needed.
MODULES = {"torch": "engines.torch_engine", "tensorrt_llm": "engines.trtllm"}


@functools.cache
def current() -> Engine:
    """This process's engine."""
    name = os.environ.get("SUITE_ENGINE", "torch")
    if name not in MODULES:
        raise ValueError(f"SUITE_ENGINE is {name!r}; set it to one of {', '.join(MODULES)}")
    engine: Engine = importlib.import_module(MODULES[name]).create()
    return engine


def models_root() -> Path:
    return Path(os.environ.get("SUITE_MODELS", "models"))


def cache_root() -> Path:
    return Path(os.environ.get("SUITE_CACHE") or Path(tempfile.gettempdir(), f"model-suites-{os.getuid()}"))

"""Run multi-GPU tests as a matrix of nox sessions, with verdicts you can trust."""

__version__ = "0.1.0"

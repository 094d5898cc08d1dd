"""Chooses and installs conda packages: the pinned toolchain, and tools that are fetched when needed."""

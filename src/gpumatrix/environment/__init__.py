"""Makes environments: the pinned toolchain, and images.

The slow parts run as child processes under a supervisor, like any other step, so that they can be cancelled.
"""

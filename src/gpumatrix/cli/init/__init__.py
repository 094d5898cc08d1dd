"""Reads a project's files for `init`, without running any of them, and holds the templates of its manifests."""

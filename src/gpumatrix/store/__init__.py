"""Reads and keeps files: the cache, file locks, source indexes and git repositories."""

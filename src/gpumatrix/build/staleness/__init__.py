"""Finds what a build tool would wrongly keep from an earlier build, and removes it."""

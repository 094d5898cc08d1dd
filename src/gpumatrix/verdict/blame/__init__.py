"""Finds what went wrong in an attempt, on which rank and at which line."""

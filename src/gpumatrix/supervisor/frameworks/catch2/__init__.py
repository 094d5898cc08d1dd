"""Follows the tests of Catch2."""

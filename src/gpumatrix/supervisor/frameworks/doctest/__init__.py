"""Follows the tests of doctest."""

"""Follows the tests of GoogleTest."""

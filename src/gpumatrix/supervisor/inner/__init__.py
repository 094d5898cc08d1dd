"""Follows the processes that a launch's program starts by itself, and the ranks among them."""

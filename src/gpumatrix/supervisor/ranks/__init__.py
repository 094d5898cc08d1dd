"""Starts each rank with its own arguments, output and tools, and follows its process."""

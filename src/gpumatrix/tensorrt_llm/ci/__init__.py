"""Reads the files that drive upstream's CI: its test lists, its waives and its stages."""

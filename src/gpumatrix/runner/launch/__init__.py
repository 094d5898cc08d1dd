"""Runs one launch: its repeats, its parts, and the attempts of each part."""

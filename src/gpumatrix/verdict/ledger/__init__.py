"""Adds up the attempts of one try of a part, so that each of its tests has one result."""

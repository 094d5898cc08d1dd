"""Adds up the attempts of one part of a launch, so that each of its tests has one result."""

"""Carries plans out: environment, build, prepare steps and launches, in that order."""

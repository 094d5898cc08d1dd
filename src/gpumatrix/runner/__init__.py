"""Carries plans out: the environment, the build, the prepare steps and the launches, in that order."""

"""Folds a supervisor's events into the state of one attempt, which is one start of a launch's ranks."""

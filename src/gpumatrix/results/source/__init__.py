"""Records which code a run has tested, and tells whether two runs had the same."""

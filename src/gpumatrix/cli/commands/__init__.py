"""The commands. The function of each takes the parsed arguments and returns the exit code."""

"""One module for each command. Its `main` takes the parsed arguments and returns the exit code."""

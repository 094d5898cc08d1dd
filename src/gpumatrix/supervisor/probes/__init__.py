"""Small programs that an environment's own Python runs, to report on that environment or add to it."""

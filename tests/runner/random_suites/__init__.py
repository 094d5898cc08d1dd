"""Random suites with faults, the runs that are made of them, and a model of what their verdicts may be."""

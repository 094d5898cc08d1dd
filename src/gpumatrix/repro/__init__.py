"""Repeats a recorded failure. A record is untrusted: it names what to run, and the repository says how."""

"""Combines the records of several runs: reruns, shards, and the sessions of a report."""

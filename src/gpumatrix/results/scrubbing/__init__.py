"""Keeps secrets out of records, events and the files that launches leave."""

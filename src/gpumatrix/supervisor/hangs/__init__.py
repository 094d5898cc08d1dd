"""Notices a launch that makes no progress, takes its stacks, and proves deadlocks."""

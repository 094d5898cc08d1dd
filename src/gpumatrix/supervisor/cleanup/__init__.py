"""Removes the temporary files and the shared memory that a job leaves behind."""

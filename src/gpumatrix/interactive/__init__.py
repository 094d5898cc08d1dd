"""Gives a person a shell or a debugger in a session's environment."""

"""Installs a project's pip packages, and the project itself, into its build tree."""

"""Brings a build tree up to date: its copy of the source, its Python packages, the build and the prepare steps."""

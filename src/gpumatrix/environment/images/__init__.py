"""Pulls, builds and unpacks container images."""

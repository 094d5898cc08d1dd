"""Writes the ranks' logs, and reads test reports, traces and findings out of them."""

"""Writes logs, and reads test reports and the traces of crashes."""

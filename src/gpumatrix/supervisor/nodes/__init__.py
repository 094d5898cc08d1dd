"""Lets the supervisors of one job work together across the nodes of a cluster."""

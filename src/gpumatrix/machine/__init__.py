"""GPUs, their health and locks, and the scheduler that packs launches onto a host or a cluster."""

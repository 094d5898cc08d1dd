"""This host: its GPUs, their health and locks, and the packing of launches onto them."""

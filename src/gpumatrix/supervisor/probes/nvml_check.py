"""Prints how NVML answers in an environment; fails where there is none. Run as a script by its own Python."""

import ctypes

if __name__ == "__main__":
    nvml = ctypes.CDLL("libnvidia-ml.so.1")
    nvml.nvmlErrorString.restype = ctypes.c_char_p
    status = nvml.nvmlInit_v2()
    print(f"Failed to initialize NVML: {nvml.nvmlErrorString(status).decode()}" if status else "NVML answers")

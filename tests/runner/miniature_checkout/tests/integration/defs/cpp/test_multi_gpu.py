"""Layout A1 is known by the name run_disagg_multi_gpu_tests in this file."""

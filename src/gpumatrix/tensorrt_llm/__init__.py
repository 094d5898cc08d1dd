"""The built-in project that --source selects. Only `gpumatrix.projects` imports this package."""

"""What runs inside a session's environment.

The image is the user's, so this package is mounted into it. It may use only the standard library of Python 3.8,
and nothing of gpumatrix outside this folder.
"""

raise ImportError("no libcudart here")

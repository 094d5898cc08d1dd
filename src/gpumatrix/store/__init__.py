"""What gpumatrix keeps on disk: the cache, file locks and source indexes. Also its one way to git."""

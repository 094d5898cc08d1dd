"""agg_unit_mem_df.csv: how many of xdist's workers upstream gives a unittest/ entry on each GPU model."""

import csv
from collections import defaultdict
from pathlib import Path

from gpumatrix.tensorrt_llm.checkout import text_of
from gpumatrix.tensorrt_llm.ci.sources import DEFS

MOST_WORKERS = 8  # upstream's limit


def read_workers(root: Path) -> dict[str, dict[str, int]]:
    """Returns the workers by entry and by the GPU's exact name. Where there is no number, there is one process."""
    workers: dict[str, dict[str, int]] = defaultdict(dict)
    for row in csv.DictReader(text_of(root / DEFS / "agg_unit_mem_df.csv").splitlines()):
        entry, gpu, factor = (row.get(name) or "" for name in ("unittest_case_name", "gpu", "parallel_factor"))
        if factor.strip().isdecimal():
            workers[entry][gpu] = min(int(factor), MOST_WORKERS)
    return workers

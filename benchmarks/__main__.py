import sys
import tempfile
from pathlib import Path

from benchmarks.goals import GOALS

if unknown := set(sys.argv[1:]) - GOALS.keys():
    sys.exit(f"no benchmark is named {min(unknown)!r}; choose from {', '.join(GOALS)}")
print("| what | gpumatrix | baseline | figure | goal | met |\n| --- | --- | --- | --- | --- | --- |", flush=True)
for name in sys.argv[1:] or GOALS:
    with tempfile.TemporaryDirectory() as scratch:
        for *cells, met in GOALS[name](Path(scratch)):
            print("|", " | ".join(map(str, cells)), "| yes |" if met else "| **no** |", flush=True)

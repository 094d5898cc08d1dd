"""How much of a file is searched at a time, and how much may be unpacked from it."""

from gpumatrix.results.scrubbing.formats import CannotSearch

CHUNK = 4 << 20
OVERLAP = 1 << 16  # no secret is longer
DEEPEST = 8  # how many archives may lie within each other
MOST_UNPACKED = 16 << 30  # bytes, from one file


class UnpackingBudget:
    def __init__(self) -> None:
        self._spent = 0

    def spend(self, size: int) -> None:
        self._spent += size
        if self._spent > MOST_UNPACKED:
            raise CannotSearch(f"it unpacks to more than {MOST_UNPACKED >> 30} GiB")

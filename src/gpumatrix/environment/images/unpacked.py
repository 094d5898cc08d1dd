"""An image as a folder in the cache, which Apptainer and Podman run from any node that sees it."""

import json
import re
from collections.abc import Iterable

from gpumatrix.store.paths import cache, digest, read_state, write_whole


class Unpacked:
    """An image's folder. Its key starts with the image's name, and changes whenever its content does."""

    def __init__(self, key: str) -> None:
        name = re.sub(r"\W+", "-", key.rpartition("/")[2].partition(":")[0])[:40]
        self.folder = cache() / "unpacked" / f"{name}-{digest(key)}"
        self.root, self.scratch = self.folder / "root", self.folder / "scratch"
        self._description = self.folder / "image.json"  # written last

    def is_finished(self) -> bool:
        return "env" in read_state(self._description)

    def finish(self, settings: Iterable[str], is_from_apt: bool = False) -> None:
        """Marks the image as whole, and stores its variables, given as NAME=VALUE."""
        write_whole(self._description, json.dumps({"env": list(settings), "apt": is_from_apt}))

    def settings(self) -> list[str]:
        return list(read_state(self._description)["env"])

    def is_from_apt(self) -> bool:
        """Whether the system under the toolchain came from apt, not from a registry."""
        return bool(read_state(self._description).get("apt"))

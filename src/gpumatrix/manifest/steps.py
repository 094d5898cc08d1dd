"""The order of the prepare steps."""

from collections.abc import Iterable
from graphlib import TopologicalSorter

from gpumatrix.manifest.tables import Manifest, Suite


def steps_in_order(manifest: Manifest, names: Iterable[str]) -> list[str]:
    """Returns the named prepare steps and all that they need, each after its needs."""
    needs: dict[str, tuple[str, ...]] = {}
    pending = list(names)
    while pending:
        name = pending.pop(0)
        if name not in needs:
            needs[name] = manifest.prepare[name].needs
            pending += needs[name]
    return list(TopologicalSorter(needs).static_order())


def steps_of_suite(manifest: Manifest, suite: Suite) -> list[str]:
    """Returns the prepare steps that any launch of the suite needs."""
    return steps_in_order(manifest, [*suite.needs, *(name for launch in suite.launches for name in launch.needs)])

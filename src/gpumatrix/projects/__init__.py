"""Built-in projects: the only code that knows what is being tested."""

from pathlib import Path

from gpumatrix.project import Project


def for_checkout(source: Path, models: Path | None) -> Project:
    """The project that --source selects."""
    from gpumatrix.projects import tensorrt_llm

    return tensorrt_llm.load(source, models)

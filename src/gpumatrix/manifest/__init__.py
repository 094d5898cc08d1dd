"""Reads gpumatrix.toml and checks it once, so that nothing later has to."""

from gpumatrix.manifest.checks import steps_in_order
from gpumatrix.manifest.reading import (
    FILE_NAME,
    json_schema,
    parse_manifest,
    read_manifest,
    read_toml,
    read_waivers,
)
from gpumatrix.manifest.tables import Manifest

__all__ = [
    "FILE_NAME",
    "Manifest",
    "json_schema",
    "parse_manifest",
    "read_manifest",
    "read_toml",
    "read_waivers",
    "steps_in_order",
]

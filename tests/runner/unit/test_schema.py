"""The JSON Schema that editors use."""

import json
import tomllib

import jsonschema
import pytest
from harness import ROOT

SCHEMA = json.loads((ROOT / "gpumatrix.schema.json").read_text())
MANIFESTS = [ROOT / "gpumatrix.toml", *sorted(ROOT.glob("examples/*/gpumatrix.toml"))]
MANIFESTS += sorted(ROOT.glob("tests/runner/fixtures/*/gpumatrix.toml"))


def test_the_file_is_current(gpumatrix):
    jsonschema.Draft7Validator.check_schema(SCHEMA)
    assert json.loads(gpumatrix("schema").stdout) == SCHEMA, "run `gpumatrix schema > gpumatrix.schema.json`"


@pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: str(path.relative_to(ROOT)))
def test_our_manifests_are_valid(path):
    jsonschema.validate(tomllib.loads(path.read_text()), SCHEMA)


@pytest.mark.parametrize("launch", [{"name": "a", "rank": 2}, {"name": "a", "ranks": 0}, {"command": "true"}])
def test_a_mistake_is_not(launch):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"suites": {"s": {"launches": [launch]}}}, SCHEMA)

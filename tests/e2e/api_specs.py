"""Checks replies against the published OpenAPI files in $TRIREME_TEST_DATA/api-specs."""

import functools
import json
import os
import warnings
from pathlib import Path

import jsonschema
import pytest
import yaml


def _as_json_schema(node):
    """OpenAPI 3.0 says `nullable` where JSON Schema has a null type."""
    if isinstance(node, list):
        return [_as_json_schema(item) for item in node]
    if not isinstance(node, dict):
        return node
    schema = {key: _as_json_schema(value) for key, value in node.items()}
    return {"anyOf": [schema, {"type": "null"}]} if node.get("nullable") is True else schema


@functools.cache
def _components(file):
    if not os.environ.get("TRIREME_TEST_DATA"):
        reason = (
            "replies are NOT checked against the specs: set TRIREME_TEST_DATA to a folder with api-specs/"
        )
        warnings.warn(reason, stacklevel=1)
        pytest.skip(reason)
    text = Path(os.environ["TRIREME_TEST_DATA"], "api-specs", file).read_text()
    spec = json.loads(text) if file.endswith(".json") else yaml.safe_load(text)
    return {"schemas": _as_json_schema(spec["components"]["schemas"])}


def validate(file, schema, *replies):
    assert replies
    root = {"$ref": f"#/components/schemas/{schema}", "components": _components(file)}
    validator = jsonschema.Draft202012Validator(root)
    for reply in replies:
        validator.validate(reply)

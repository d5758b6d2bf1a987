"""The Python answer classes have the fields and the types of the Rust ones.

A test in `crates/analysis` keeps `fixtures/answer_types.json` equal to the Rust types' schema.
"""

import dataclasses
import json
import typing

import memgauge
import pytest
from support import ROOT

SCHEMAS = json.loads((ROOT / "tests/fixtures/answer_types.json").read_text())
SCALARS = {"integer": int, "string": str, "boolean": bool, "null": type(None)}


def assert_same_type(hint, schema, seen):
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        if (hint, name) not in seen:
            seen.add((hint, name))
            assert_same_type(hint, SCHEMAS[name], seen)
    elif "anyOf" in schema or isinstance(schema.get("type"), list):
        options = schema.get("anyOf") or [{**schema, "type": name} for name in schema["type"]]
        for option, option_schema in zip(typing.get_args(hint), options, strict=True):
            assert_same_type(option, option_schema, seen)
    elif "oneOf" in schema:
        assert hint is str
    elif "properties" in schema:
        assert dataclasses.is_dataclass(hint)
        hints = typing.get_type_hints(hint)
        assert hints.keys() - {"_text"} == schema["properties"].keys(), hint
        for name, field in schema["properties"].items():
            assert_same_type(hints[name], field, seen)
    elif schema["type"] == "array":
        assert typing.get_origin(hint) is tuple
        assert_same_type(typing.get_args(hint)[0], schema["items"], seen)
    elif schema["type"] == "object":
        assert typing.get_origin(hint) is dict
        assert_same_type(typing.get_args(hint)[1], schema["additionalProperties"], seen)
    else:
        assert hint is SCALARS[schema["type"]]


@pytest.mark.parametrize(
    "answer", ["Report", "Peak", "Leaks", "Diff", "Check", "Tune", "Cures", "FitSearch"]
)
def test_a_python_answer_mirrors_its_rust_type(answer):
    assert_same_type(getattr(memgauge, answer), SCHEMAS[answer], set())

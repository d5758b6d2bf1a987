"""A crate depends only on crates of lower layers. `lint-imports` checks the Python package."""

import json

from support import ROOT, execute

LAYERS = [
    {"units", "trace", "simgpu", "redirect", "sandbox"},
    {"snapshot", "recorder", "heap"},
    {"input", "allocator", "job"},
    {"analysis", "launch"},
    {"api", "export"},
    {"server"},
    {"cli"},
    {"python", "fuzz"},
]


def test_no_crate_depends_on_its_own_layer_or_a_higher_one():
    listed = execute(["cargo", "metadata", "--no-deps", "--format-version=1"], cwd=ROOT)
    level = {f"memgauge-{name}": at for at, layer in enumerate(LAYERS) for name in layer}
    crates = json.loads(listed.stdout)["packages"]
    assert {crate["name"] for crate in crates} == level.keys()
    upward = [
        (crate["name"], used["name"])
        for crate in crates
        for used in crate["dependencies"]
        if level.get(used["name"], -1) >= level[crate["name"]]
    ]
    assert upward == []

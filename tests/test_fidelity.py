"""A quick part of `make fidelity`: published peaks that do not depend on the version of torch."""

import runpy

import pytest
from support import BIN, ROOT

FIDELITY = runpy.run_path(str(ROOT / "fidelity/run.py"))
FIGURES = {figure["name"]: figure for figure in FIDELITY["FIGURES"]}


@pytest.mark.parametrize(
    "name",
    [
        "GPT-2, bf16, flash attention",
        "Linear layer and cross entropy",
        "Multi-token attention",
        "Conv3d, video frames",
    ],
)
def test_a_dry_run_is_within_2_percent_of_a_real_gpu(name):
    result = FIDELITY["dry_run"](FIGURES[name], BIN)
    assert result["fits"], result["log"]
    assert result["bytes"] == pytest.approx(FIGURES[name]["published_bytes"], rel=0.02)


def test_the_manual_has_a_row_for_each_figure():
    manual = (ROOT / "docs/dry-run-accuracy.md").read_text()
    assert [name for name in FIGURES if f"| [{name}](" not in manual] == []

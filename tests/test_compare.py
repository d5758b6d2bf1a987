"""Ranks against each other, `diff` and `check`."""

import gc
import json
import runpy
import sys
import textwrap
import types

import memgauge
import pytest
import snapshots
import torch
from support import MiB, cli, report
from training import findings, here

SCRIPT = """\
import torch
def layer(size):
    first = torch.empty(size << 20, dtype=torch.uint8)
    second = torch.empty(3 << 20, dtype=torch.uint8)
    # extra
    third = torch.empty(size << 20, dtype=torch.uint8)
    return locals()
def main():
    kept = torch.empty(20 << 20, dtype=torch.uint8)
    return kept, layer(5)
"""


def record(folder, path, source):
    (script := folder / path).parent.mkdir(parents=True, exist_ok=True)
    script.write_text(source)
    main = runpy.run_path(str(script))["main"]
    gc.collect()
    with memgauge.Session(folder / "out"):
        main()
    return folder / "out"


@pytest.fixture
def pair(tmp_path):
    extra = "extra = torch.empty(7 << 20, dtype=torch.uint8)"
    shifted = "\n" * 9 + SCRIPT.replace("# extra", extra).replace("def main", "\n\ndef main")
    return (
        record(tmp_path / "a", "v1/src/train.py", SCRIPT),
        record(tmp_path / "b", "elsewhere/train_v2.py", shifted),
    )


def test_diff_shows_only_the_new_tensor_though_lines_and_paths_have_changed(pair):
    answer = json.loads(cli("diff", "--json", *pair).stdout)
    (change,) = answer["changes"]
    assert (answer["delta_bytes"], change["delta_bytes"], change["site"]["line"]) == (
        7 * MiB,
        7 * MiB,
        14,
    )
    before, after = map(memgauge.load, pair)
    assert [it.delta_bytes for it in after.diff(before).changes] == [-7 * MiB]
    assert str(before.diff(after)) == cli("diff", *pair).stdout.rstrip()
    assert "+7.00 MiB" in str(before.diff(after))
    assert before.diff(before).changes == ()


def test_diff_matches_a_line_that_grew_in_snapshots_of_other_machines(tmp_path):
    before = snapshots.save(tmp_path / "a.pickle", snapshots.training())
    moved = json.dumps(snapshots.training(activations=40)).replace("/work/", "/srv/x/")
    (tmp_path / "b.json").write_text(moved.replace('"line": 2', '"line": 12'))
    (change,) = memgauge.load(before).diff(memgauge.load(tmp_path / "b.json")).changes
    assert (change.before_bytes, change.after_bytes, change.site.line) == (30 * MiB, 40 * MiB, 120)
    result = cli("diff", before, tmp_path / "absent")
    assert (result.returncode, result.stdout, "absent: no such" in result.stderr) == (2, "", True)


def test_check_holds_a_run_to_a_size_and_to_a_baseline(pair):
    before, after = pair
    peak = report(after)["devices"][0]["peak_requested_bytes"]
    cases = [
        (["--max-peak", peak], 0),
        (["--max-peak", peak - 1], 1),
        (["--max-reserved", "1 MB"], 1),
        (["--baseline", after], 0),
        (["--baseline", before, "--tolerance", "7MiB"], 0),
        (["--baseline", before, "--tolerance", "6.9m"], 1),
        (["--baseline", before / "absent"], 2),
        (["--max-peak", "lots"], 2),
    ]
    assert [cli("check", after, *options).returncode for options, _ in cases] == [
        it[1] for it in cases
    ]
    answer = memgauge.load(after).check(max_peak=peak, baseline=memgauge.load(before), tolerance=0)
    assert ([it.passed for it in answer.checks], bool(answer)) == ([True, True, False], False)
    assert "7.00 MiB more came from train_v2.py:14" in answer.checks[2].message


def test_check_gates_a_dry_run(job):
    job.write("""
        kept = []
        for _ in range(9):
            kept.append(spike(int(sys.argv[1]), "cuda")), update()
    """)
    check = lambda *options: json.loads(cli("check", "--json", job.out, *options).stdout)  # noqa: E731
    assert "until a leak uses that up" in job.dry_run("--steps=6", arguments=["1024"]).stdout
    assert [check("--max-peak", size)["passed"] for size in ("6GiB", "5.9GiB")] == [True, False]
    assert "leaks 1.00 GiB a step" in check("--no-leaks")["checks"][1]["message"]
    job.dry_run(arguments=["50000"], code=1)
    assert cli("check", job.out, "--max-peak=1TB").returncode == 1


def play(folder, monkeypatch, rank, stage, tokens):
    """One rank of a job of six, with its place given as Megatron would."""
    for name, value in {"RANK": rank, "WORLD_SIZE": 6, "SLURM_JOB_ID": 1}.items():
        monkeypatch.setenv(name, str(value))
    state = types.SimpleNamespace(
        model_parallel_is_initialized=lambda: stage is not None,
        get_pipeline_model_parallel_rank=lambda: stage,
        get_pipeline_model_parallel_world_size=lambda: 2,
    )
    monkeypatch.setitem(sys.modules, "megatron.core.parallel_state", state)
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=6)
    weight = torch.zeros(MiB, requires_grad=True)
    optimizer = torch.optim.Adam([weight])
    with memgauge.Session(folder):
        for count in tokens:
            line, logits = here(), torch.empty(count * MiB, dtype=torch.uint8)
            weight.sum().backward()
            optimizer.step()
            del logits
    torch.distributed.destroy_process_group()
    return line


def test_the_rank_step_and_site_of_four_times_the_tokens_are_named(tmp_path, monkeypatch):
    # Or an earlier test's dead optimizer would be counted.
    gc.collect()
    for rank in range(6):
        tokens = [100, 100, 400 if rank == 4 else 100, 100, 100]
        line = play(tmp_path, monkeypatch, rank, None, tokens)
    (finding,) = (it for it in findings(tmp_path) if it.kind != "gc_stall")
    assert (finding.kind, finding.rank, finding.site.line) == ("imbalance", 4, line)
    assert (finding.bytes, "in step 3" in finding.message) == (300 * MiB, True)
    # Adam's state first appears in step 1, and is in the peak.
    kinds = {it.name: it.bytes for it in memgauge.load(tmp_path).devices[0].kinds}
    assert kinds["optimizer_state"] == 8 * MiB + 4


def test_the_worst_rank_is_named_and_stages_are_not_compared_with_each_other(tmp_path, monkeypatch):
    for rank in range(6):
        play(tmp_path, monkeypatch, rank, rank // 3, [[900, 910, 900, 100, 100, 200][rank]] * 2)
    text = cli("report", tmp_path).stdout
    assert "on rank 1 (cpu, pipeline stage 0)" in textwrap.shorten(text, 200)
    (finding,) = findings(tmp_path, "imbalance")
    assert (finding.rank, "median of pipeline stage 1" in finding.message) == (5, True)
    assert "headroom" in text

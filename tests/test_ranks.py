"""Monitoring under real `torchrun`, with gloo and four ranks."""

import json
import re

import pytest
from support import BIN, Job, inspect, report, warnings
from training import gigabytes

SIZES = [100_000_001, 200_000_003, 700_000_007, 300_000_005]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("ranks")).copy("ranks.py")
    result = job.check(0, [BIN / "torchrun", "--standalone", "--nproc-per-node=4", "job.py"])
    seen = [json.loads((job.folder / f"seen-{rank}.json").read_text()) for rank in range(4)]
    return job.folder, result, seen


def test_the_aggregates_are_exact_and_name_the_worst_rank(run):
    folder, _, seen = run
    name = "memory/step_peak_requested_mem"
    files = report(folder / "out")["files"]
    base = inspect(files[0]["path"])["stats"]["cpu/peak_requested"][3] - SIZES[0]
    peaks = [base + size for size in SIZES]
    expected = [*map(gigabytes, (sum(peaks) / 4, min(peaks), max(peaks))), 2]
    for rank, each in enumerate(seen):
        metrics = each["steps"][3]
        assert [metrics[f"{name}_{it}"] for it in ("avg", "min", "max", "max_rank")] == expected
        assert metrics[name] == gigabytes(peaks[rank])
        assert f"{name}_max" not in each["steps"][2]


def test_there_is_one_collective_an_interval_and_no_other(run):
    for each in run[2]:
        assert (each["counts"], each["nemo_counts"]) == ([0, 1, 1, 2, 2, 3], [1, 0, 1, 0, 1])


def test_only_the_chosen_ranks_write_and_one_that_cannot_stops_no_one(run):
    folder, result, _ = run
    ranks = lambda name: [file["rank"] for file in report(folder / name)["files"]]  # noqa: E731
    assert [ranks(it) for it in ("out", "out/snapshots", "out/mindspeed", "nemo")] == [
        [0, 1, 2],
        [0, 2],
        [1],
        [2],
    ]
    # One each for the capture, the window and the profiler.
    assert ["file/out" in warning for warning in warnings(result)] == [True] * 3, warnings(result)
    assert "Ranks [1, 3] dump their memory snapshots to out/mindspeed" in result.stdout


def test_the_place_in_the_mesh_is_in_the_capture_and_in_mem_info(run):
    folder, result, _ = run
    assert [file["mesh"] for file in report(folder / "out")["files"]] == [
        {"dp": 0, "tp": 0},
        {"dp": 0, "tp": 1},
        {"dp": 1, "tp": 0},
    ]
    places = re.findall(r"step: 2, global_rank: (.), tp_rank: (.), dp_rank: (.),", result.stdout)
    assert sorted(map("".join, places)) == ["000", "110", "201", "311"]


def test_reduce_value_is_exact(run):
    big = 1 << 40
    for each in run[2]:
        assert each["reduced"] == [4 * big + 6, big, big + 3, big + 1.5]
        assert (each["mixed"], each["reductions"]) == (3.5, 5)


def test_nemos_monitor_aggregates_even_where_ranks_have_different_keys(run):
    logged = [each["nemo"] for each in run[2]]
    peaks = [each["memory/peak"] for each in logged]
    assert peaks == pytest.approx([size / 1e9 for size in SIZES], abs=1e-4)
    for each in logged:
        assert (each["memory/peak_min"], each["memory/peak_max"]) == (peaks[0], peaks[2])
        assert each["memory/peak_avg"] == pytest.approx(sum(peaks) / 4, 1e-4)
    assert logged[1]["memory/only_here_max"] == logged[1]["memory/only_here"]

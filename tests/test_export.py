"""`memgauge export --format pickle`, read back by PyTorch's own tools."""

import os
import pickle
import pickletools
import re

import memgauge
import pytest
from snapshots import save, training
from support import MiB, cli, report

VIEWER_OPCODES = """
    PROTO FRAME STOP MARK NONE NEWTRUE NEWFALSE BININT BININT1 BININT2 LONG1 BINFLOAT
    SHORT_BINUNICODE BINUNICODE EMPTY_LIST LIST APPEND APPENDS EMPTY_DICT DICT SETITEM SETITEMS
    EMPTY_TUPLE TUPLE TUPLE1 TUPLE2 TUPLE3 MEMOIZE BINPUT LONG_BINPUT BINGET LONG_BINGET
"""


def export(source, target, *options):
    result = cli("export", source, "--format", "pickle", "-o", target, *options)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    data = target.read_bytes()
    assert data[:2] == b"\x80\x04"
    assert {opcode.name for opcode, _, _ in pickletools.genops(data)} <= set(VIEWER_OPCODES.split())
    return pickle.loads(data)


def figures(
    path, keys=("peak_requested_bytes", "peak_reserved_bytes", "steps", "events", "simulated")
):
    return [[device[key] for key in keys] for device in report(path)["devices"]]


def summary(snapshot):
    """The totals that PyTorch prints. On the way it asserts that blocks fill their segments."""
    from torch.cuda import _memory_viz

    (
        _memory_viz.trace(snapshot),
        _memory_viz.trace_plot(snapshot),
        _memory_viz.segment_plot(snapshot),
    )
    totals = _memory_viz.segsum(snapshot)
    return re.findall(r"(segments|total_reserved|total_allocated): (\S+)", totals)


def assert_replays_backwards(snapshot):
    """As the viewer does, which throws if a block is ever outside every segment."""
    for device, trace in enumerate(snapshot["device_traces"]):
        segments = [it for it in snapshot["segments"] if it["device"] == device]
        held = {it["address"]: it["total_size"] for it in segments}
        for entry in reversed(trace):
            if entry["action"] == "segment_alloc":
                del held[entry["addr"]]
            elif entry["action"] == "segment_free":
                held[entry["addr"]] = entry["size"]
            elif entry["action"] == "alloc":
                assert any(
                    0 <= entry["addr"] - at <= size - entry["size"] for at, size in held.items()
                )


@pytest.mark.parametrize("settings", ["", "expandable_segments:True"])
def test_pytorch_reads_a_cuda_capture_and_agrees_on_the_totals(job, settings):
    job.write("""
        side, kept = torch.cuda.Stream(), []
        for size in range(1, 40):
            with torch.cuda.stream(side if size % 3 else None):
                kept.append(torch.empty(size * size * 9001, device="cuda"))
            if size % 4 == 0:
                del kept[size // 2], kept[0]
                torch.cuda.empty_cache(), update()
        with torch.cuda.stream(side):
            torch.cuda._sleep(10**13)
        waiting = spike(3, "cuda")
        waiting.record_stream(side)
        del waiting
        torch.cuda.memory._dump_snapshot("theirs.pickle")
        os._exit(0)
    """).dry_run("--steps=99", "--allow-write=.", env={"PYTORCH_CUDA_ALLOC_CONF": settings})
    ours = export(job.out, job.folder / "ours.pickle")
    theirs = pickle.loads((job.folder / "theirs.pickle").read_bytes())

    def live(snapshot):
        blocks = (block for segment in snapshot["segments"] for block in segment["blocks"])
        used = (it for it in blocks if it["state"] != "inactive")
        return sorted((it["address"], it["requested_size"], it["state"]) for it in used)

    assert live(ours) == live(theirs)
    assert summary(ours) == summary({**theirs, "device_traces": ours["device_traces"]})
    assert figures(job.folder / "ours.pickle") == figures(job.out)[:1]
    assert ours["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"] == settings


def test_the_cpu_becomes_device_0_and_the_gaps_of_a_capped_capture_are_bridged(tmp_path):
    import torch

    kept = []
    with memgauge.Session(tmp_path / "out", max_size="1MB") as session:
        for step in range(1, 1001):
            [torch.empty(size) for size in range(1, 400)]
            kept = [*kept[-5:], torch.empty(200 * MiB if step == 300 else step, dtype=torch.uint8)]
            session.step()
    keys = ("peak_requested_bytes", "peak_reserved_bytes", "final_requested_bytes", "steps")
    result = cli("export", tmp_path / "out", "--format=pickle", "-o", tmp_path / "a")
    assert result.returncode == 0
    assert figures(tmp_path / "a", keys) == figures(tmp_path / "out", keys)

    with memgauge.Session(tmp_path / "out"):
        torch.empty(9)
    snapshot = export(tmp_path / "out", tmp_path / "a")
    assert len(snapshot["device_traces"]) == 1
    assert_replays_backwards(snapshot)
    assert summary(snapshot)


def test_real_snapshots_survive_a_round_trip(tmp_path, corpus):
    keys = ("device_type", "device_index", "events", "peak_requested_bytes", "peak_reserved_bytes")
    for path in corpus.glob("*.pickle"):
        export(path, tmp_path / "a")
        assert figures(tmp_path / "a", (*keys, "steps")) == figures(path, (*keys, "steps")), (
            path.name
        )


def test_a_folder_gives_its_worst_rank_or_the_one_asked_for(tmp_path):
    (folder := tmp_path / "run").mkdir()
    for rank, activations in enumerate([30, 60, 40]):
        save(folder / f"rank{rank}.pickle", training(activations=activations))
    for options, peak in [((), 75), (("--rank=2",), 55)]:
        export(folder, tmp_path / "a", *options)
        assert figures(tmp_path / "a")[0][0] == peak * MiB
    assert (
        cli("export", folder, "--format=pickle", "-o", tmp_path / "a", "--rank=3").returncode == 2
    )


def test_a_failed_export_loses_nothing(tmp_path):
    import resource

    source = save(tmp_path / "source", training(steps=500))
    (target := tmp_path / "target").write_text("earlier")
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))  # noqa: E731
    result = cli("export", source, "--format=pickle", "-o", target, preexec_fn=limit)
    assert (result.returncode, "File too large" in result.stderr) == (2, True)
    assert cli("export", source, "--format=pickle", "-o", source).returncode == 2
    assert (target.read_text(), sorted(os.listdir(tmp_path))) == ("earlier", ["source", "target"])

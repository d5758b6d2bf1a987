"""MindSpeed-MM's memory profiler, in a hand-written loop."""

import dataclasses
import re
import sys
import types

import pytest
import torch
from memgauge import _native
from memgauge.compat import mindspeed
from memgauge.compat.mindspeed import MemoryProfiler, MemoryProfilerConfig, memory_profiler
from support import MiB, report, warnings
from training import entries, spike, spikes_in


def config(folder, **changes):
    usual = {"enable": True, "save_path": str(folder), "stacks": "python"}
    return types.SimpleNamespace(**vars(MemoryProfilerConfig()) | usual | changes)


def train(profiler, settings, device, steps=4):
    """As MindSpeed's trainers do. The model takes 50 MiB, and iteration N takes N."""
    profiler.reset(settings)
    spike(50, device)
    for step in range(1, steps + 1):
        profiler.step()
        spike(step, device)
    profiler.stop()


def lines(capsys):
    found = [line for line in capsys.readouterr().out.splitlines() if line.startswith("step")]
    return [{label: int(it) for label, it in re.findall(r"(\w+): (\d+)", line)} for line in found]


def test_the_defaults_and_the_instance():
    expected = (False, 1, 2, "./memory_snapshot", [0], "all", None, False)
    assert dataclasses.astuple(MemoryProfilerConfig()) == expected
    assert (type(memory_profiler), memory_profiler.enable) == (MemoryProfiler, False)


@pytest.mark.parametrize(
    ("start", "end", "spikes"),
    [(1, 2, [1]), (0, 2, [50, 1]), (2, 4, [2, 3]), (2, 2, []), (3, 99, [3, 4]), (7, 9, None)],
)
def test_a_window_has_exactly_the_documented_steps(device, tmp_path, capsys, start, end, spikes):
    profiler, kept = MemoryProfiler(), spike(1, device)
    train(profiler, config(tmp_path / "new", start_step=start, end_step=end), device)
    paths = list((tmp_path / "new").iterdir())
    assert [spikes_in(it) for it in paths] == ([] if spikes is None else [spikes])
    assert (profiler.enable, profiler.current_step, profiler.end_step) == (False, 5, end)
    assert (_native.is_listening(), kept.nbytes) == (False, MiB)
    for path in paths:
        assert re.fullmatch(r"snapshot_\d{4}(-\d\d){4}_0\.pickle", path.name)
        assert str(path) in capsys.readouterr().out


def test_the_end_of_the_window_clears_enable_and_none_disables(tmp_path):
    profiler = MemoryProfiler()
    profiler.reset(config(tmp_path))
    states = [(profiler.current_step, profiler.enable)]
    for _ in range(2):
        profiler.step()
        states.append((profiler.current_step, profiler.enable))
    assert states == [(1, True), (2, True), (3, False)]
    profiler.reset(config(tmp_path / "second"))
    train(profiler, None, "cpu")
    assert list((tmp_path / "second").iterdir()) == []


def test_all_stacks_have_cpp_frames_and_max_entries_bounds_the_events(gpu, tmp_path):
    train(MemoryProfiler(), config(tmp_path, stacks="all", end_step=9, max_entries=4), gpu)
    (path,) = tmp_path.iterdir()
    (allocation,) = (it for it in entries(path) if it["action"] == "alloc")
    assert (len(entries(path)), allocation["size"]) == (4, 4 * MiB)
    assert any("at::" in frame["name"] for frame in allocation["frames"])


def test_with_no_max_entries_no_event_is_lost(tmp_path):
    profiler = MemoryProfiler()
    profiler.reset(config(tmp_path, start_step=0))
    for size in range(1, 600_001):
        torch.empty(size % 5000 + 1, dtype=torch.uint8)
    profiler.stop()
    # A snapshot of the CPU has five entries for each tensor.
    assert report(tmp_path)["devices"][0]["events"] >= 3_000_000


def test_two_dumps_in_one_minute_are_two_files(tmp_path):
    for _ in range(3):
        train(MemoryProfiler(), config(tmp_path), "cpu")
    assert [file["rank"] for file in report(tmp_path)["files"]] == [0, 0, 0]
    assert len(list(tmp_path.glob("snapshot_*_0.pickle"))) == 3


def test_a_rank_that_never_dumps_makes_the_folder_and_records_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    profiler = MemoryProfiler()
    profiler.reset(config(tmp_path / "new", start_step=0))
    assert not _native.is_listening()
    profiler.stop()
    assert list((tmp_path / "new").iterdir()) == []
    train(profiler, config(tmp_path / "new", dump_ranks=None), "cpu")
    assert len(list((tmp_path / "new").glob("*_3.pickle"))) == 1


def test_mem_info_needs_no_process_group_and_no_window(device, tmp_path, capsys):
    profiler = MemoryProfiler()
    profiler.reset(config(tmp_path, enable=False, mem_info=True))
    for size in (400, 100, 200):
        spike(size, device)
        if device == "cuda":
            theirs = [torch.cuda.max_memory_reserved(), torch.cuda.max_memory_allocated()]
        profiler.step()
    found = lines(capsys)
    labels = [
        "step",
        "global_rank",
        "tp_rank",
        "dp_rank",
        "max_memory_reserved",
        "max_memory_allocated",
    ]
    assert [list(line) for line in found] == [labels] * 3
    assert [list(line.values())[:4] for line in found] == [[step, 0, 0, 0] for step in range(3)]
    peaks = [line["max_memory_allocated"] for line in found]
    assert [(peak - peaks[1]) // MiB for peak in peaks] == [300, 0, 100]
    if device == "cuda":
        assert list(found[-1].values())[4:] == theirs
        assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    profiler.reset(MemoryProfilerConfig())


@pytest.mark.parametrize("initialised", [True, False])
@pytest.mark.parametrize("framework", ["mindspeed", "megatron"])
def test_its_ranks_come_from_a_parallel_state(monkeypatch, capsys, framework, initialised):
    # Neither runs without its hardware, so these stand in with their functions' names.
    name, module = {
        "mindspeed": (
            "mindspeed_mm.fsdp.distributed.parallel_state",
            types.SimpleNamespace(
                is_parallel_state_initialized=lambda: initialised,
                get_parallel_state=lambda: types.SimpleNamespace(
                    get_tp_rank=lambda: 1, get_dp_rank=lambda: 2
                ),
            ),
        ),
        "megatron": (
            "megatron.core.parallel_state",
            types.SimpleNamespace(
                model_parallel_is_initialized=lambda: initialised,
                get_tensor_model_parallel_rank=lambda: 1,
                get_data_parallel_rank=lambda: 2,
            ),
        ),
    }[framework]
    monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setenv("RANK", "5")
    profiler = MemoryProfiler()
    train(profiler, MemoryProfilerConfig(mem_info=True), "cpu", steps=1)
    profiler.reset(MemoryProfilerConfig())
    (line,) = lines(capsys)
    assert list(line.values())[1:4] == ([5, 1, 2] if initialised else [5, 0, 5])


def test_the_functions_of_the_megatron_backend_need_no_steps(device, tmp_path):
    spike(1, device)
    mindspeed._record("python")
    spike(2, device)
    mindspeed._dump(str(tmp_path / "first")), mindspeed._dump(str(tmp_path / "none"), [1])
    spike(3, device)
    mindspeed._dump(str(tmp_path / "second")), mindspeed._stop()
    mindspeed._dump(str(tmp_path / "stopped"))
    found = {it.parent.name: spikes_in(it) for it in tmp_path.glob("*/*")}
    assert (found, _native.is_listening()) == (
        {"first": [2], "second": [2, 3], "stopped": []},
        False,
    )


def test_a_config_needs_no_mem_info(tmp_path):
    del (old := config(tmp_path)).mem_info
    train(MemoryProfiler(), old, "cpu")
    assert [spikes_in(it) for it in tmp_path.iterdir()] == [[1]]


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_an_oom_that_skips_stop_leaves_a_snapshot_beside_memgauge_runs_capture(job, where):
    job.write(f"""
        from memgauge.compat.mindspeed import MemoryProfilerConfig, memory_profiler
        memory_profiler.reset(MemoryProfilerConfig(True, 1, 9, "dumps", stacks="python"))
        for size in (5, 6, 1 << 36):
            memory_profiler.step(), memory_profiler.step()
            kept = spike(size, "{where}")
            update()
    """)
    # The dry run is repeated with no limit, and only the sandbox keeps that from writing again.
    job.cold = where == "cuda"
    result = job.run(code=1) if where == "cpu" else job.dry_run("--allow-write=dumps", code=1)
    (path,) = (job.folder / "dumps").iterdir()
    assert (spikes_in(path), report(path)["devices"][0]["ooms"]) == ([5, 6], 1)
    assert (job.report()["devices"][0]["steps"], warnings(result)) == (2, [])


def test_an_interrupted_dump_leaves_no_file(job):
    result = job.write("""
        import resource
        from memgauge.compat.mindspeed import MemoryProfilerConfig, memory_profiler
        memory_profiler.reset(MemoryProfilerConfig(True, 0, 1, "dumps"))
        [spike(1) for _ in range(500)]
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        memory_profiler.step()
    """).python()
    assert list((job.folder / "dumps").iterdir()) == []
    (warning,) = warnings(result)
    assert "File too large" in warning


@pytest.mark.parametrize(
    "changes",
    [{"end_step": 0}, {"start_step": -1}, {"stacks": "c"}, {"dump_ranks": 0}, {"max_entries": 0}],
)
def test_a_bad_configuration_fails_at_once_by_name(tmp_path, changes):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(changes))}"):
        MemoryProfiler().reset(config(tmp_path, **changes))
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(changes))}"):
        MemoryProfilerConfig(enable=True, **changes)

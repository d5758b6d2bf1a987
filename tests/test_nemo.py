"""NeMo's memory callbacks, in a real Lightning trainer."""

import contextlib
import copy
import importlib
import logging
import math
import pickle

import lightning.pytorch as pl
import pytest
import torch
from memgauge.compat.mindspeed import MemoryProfiler, MemoryProfilerConfig
from memgauge.compat.nemo import MemoryMonitor, MemoryProfileCallback, reduce_value
from support import MiB, report
from training import NINE, by_nemos_rule, entries, fit, run_out, scalars, spike, spikes_in

PACKAGES = pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])


def witness(package, seen):
    """A callback that notes PyTorch's own statistics after each batch."""

    class Witness(package.Callback):
        def on_train_batch_end(self, *_):
            seen.append(torch.cuda.memory_stats())

    return Witness()


@PACKAGES
def test_the_monitors_metrics_reach_tensorboard(device, tmp_path, package):
    package, seen, kept = importlib.import_module(package), [], []
    callbacks = [witness(package, seen), MemoryMonitor()]

    def during(batch):
        kept.append(spike(30, device)), spike(500 - 100 * batch, device)

    trainer = fit(package, device, tmp_path, callbacks, during)
    logged = {tag: list(it.values()) for tag, it in scalars(tmp_path).items() if "memory/" in tag}
    peaks, current = logged["memory/peak_allocated_mem"], logged["memory/current_allocated_mem"]
    assert peaks == [pytest.approx(current[0] + 500 * MiB / 1e9, abs=1e-3)] * 4
    assert current[3] - current[0] == pytest.approx(90 * MiB / 1e9, abs=1e-4)
    assert all(trainer.callback_metrics[name].device.type == "cpu" for name in logged)
    if device == "cpu":
        assert set(logged) == {f"memory/{it}" for it in NINE.values() if "inactive" not in it} - {
            "memory/alloc_retries"
        }
        return
    expected = [by_nemos_rule(each) for each in seen]
    assert {name: trainer.callback_metrics[name].item() for name in logged} == expected[-1]
    as_float32 = lambda name: torch.tensor([each[name] for each in expected]).tolist()  # noqa: E731
    assert logged == {name: as_float32(name) for name in expected[0]}


def test_its_keys_are_the_users_and_those_that_the_device_lacks_are_left_out(device, tmp_path):
    keys = {"requested_bytes.all.peak": "my_bytes", "num_ooms": "oom_bytes", "no.such": "none"}
    seen = []
    trainer = fit(pl, device, tmp_path, [witness(pl, seen), MemoryMonitor(keys)], logger=False)
    logged = {name: it.item() for name, it in trainer.callback_metrics.items()}
    if device == "cuda":
        assert logged == by_nemos_rule(seen[-1], keys)
    assert set(logged) - {"memory/oom_bytes"} == {"memory/my_gigabytes"}


def test_it_aggregates_only_at_its_interval_and_needs_no_process_group(device, tmp_path):
    logged = []

    class Spy(MemoryMonitor):
        def on_train_batch_end(self, *arguments):
            logged.append({})
            self.log = lambda name, value, **_: logged[-1].update({name: value.item()})
            # NeMo passes the index of the step's last micro-batch.
            super().on_train_batch_end(*arguments[:-1], 3 * arguments[-1] + 2)

    fit(pl, device, tmp_path, [Spy({"active_bytes.all.peak": "a"}, 3)], logger=False)
    names = ["memory/a", "memory/a_avg", "memory/a_min", "memory/a_max"]
    assert [list(it) for it in logged] == [names, names[:1], names[:1], names]
    assert len(set(logged[3].values())) == 1


def test_another_tools_reset_spoils_no_peak(device, tmp_path, capsys):
    profilers = [MemoryProfiler(), MemoryProfiler()]
    for profiler in profilers:
        profiler.reset(MemoryProfilerConfig(mem_info=True))

    def during(batch):
        spike([900, 300][batch], device)
        for profiler in profilers:
            profiler.step()

    trainer = fit(pl, device, tmp_path, [MemoryMonitor()], during, max_steps=2, logger=False)
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("step")]
    peaks = [int(line.split()[-1]) for line in lines]
    assert [round((peak - peaks[-1]) / MiB) for peak in peaks] == [600, 600, 0, 0]
    assert trainer.callback_metrics["memory/peak_allocated_mem"] == pytest.approx(
        peaks[0] / 1e9, 1e-4
    )
    for profiler in profilers:
        profiler.reset(MemoryProfilerConfig())


def test_reduce_value_without_a_process_group():
    exact = (1 << 60) + 1
    assert [reduce_value(exact, it) for it in ("sum", "min", "max")] == [exact] * 3
    assert [reduce_value(torch.tensor(2.5)), reduce_value(3, "avg")] == [2.5, 3]
    assert math.isnan(reduce_value(math.nan, "max"))
    with pytest.raises(ValueError, match=r"^reduce_op"):
        reduce_value(1, "median")


@PACKAGES
def test_the_profile_is_written_without_a_process_group(device, tmp_path, package, caplog):
    callback = MemoryProfileCallback(tmp_path / "a/b")
    assert (tmp_path / "a/b").is_dir()
    package = importlib.import_module(package)
    fit(package, device, tmp_path, [callback], lambda it: spike(600 + it, device), logger=False)
    (path,) = (tmp_path / "a/b").iterdir()
    assert path.name == "memory_snapshot-rank0.pickle"
    assert [it for it in spikes_in(path) if it > 99] == [600, 601, 602, 603]
    assert torch.cuda._memory_viz.trace_plot(pickle.loads(path.read_bytes()))
    (line,) = (it.message for it in caplog.records if "GiB" in it.message)
    assert float(line.split()[-3]) >= 603 / 1024
    assert not any(it.name == "memgauge" and it.levelno > logging.INFO for it in caplog.records)
    assert not importlib.import_module("memgauge._native").is_listening()


def test_it_keeps_the_latest_100_000_events(gpu, tmp_path):
    def during(_):
        for _ in range(9000):
            torch.empty(1, device=gpu)

    fit(pl, gpu, tmp_path, [MemoryProfileCallback(tmp_path)], during, logger=False)
    assert len(entries(tmp_path / "memory_snapshot-rank0.pickle")) == 100_000


@pytest.mark.parametrize("fail", [run_out, lambda _: 1 / 0], ids=["oom", "other"])
def test_an_exception_leaves_a_snapshot(device, tmp_path, fail):
    def during(batch):
        spike(111, device), fail(device)

    with pytest.raises((RuntimeError, ZeroDivisionError)):
        fit(pl, device, tmp_path, [MemoryProfileCallback(tmp_path)], during, logger=False)
    (path,) = tmp_path.iterdir()
    assert 111 in spikes_in(path)
    assert report(path)["devices"][0]["ooms"] == (fail is run_out)


def test_a_restart_keeps_the_earlier_snapshot_and_a_caught_oom_does_not_add_one(device, tmp_path):
    callback = MemoryProfileCallback(tmp_path)
    for size in (111, 222):

        def during(batch, size=size):
            with contextlib.suppress(RuntimeError):
                spike(size, device), run_out(device)

        fit(pl, device, tmp_path, [callback], during, logger=False)
    (earlier,) = (tmp_path / "earlier").iterdir()
    assert spikes_in(earlier).count(111) == 4
    assert spikes_in(tmp_path / "memory_snapshot-rank0.pickle").count(222) == 4


@pytest.mark.parametrize(("max_steps", "warns"), [(1000, False), (1001, True), (-1, True)])
def test_a_long_or_unbounded_run_is_warned_of(tmp_path, caplog, max_steps, warns):
    options = {"max_steps": max_steps, "max_epochs": 1, "limit_train_batches": 1, "logger": False}
    fit(pl, "cpu", tmp_path, [MemoryProfileCallback(tmp_path)], **options)
    assert ("may hold only the end" in caplog.text) == warns


def test_only_listed_ranks_record_and_the_default_list_is_not_shared(tmp_path):
    first, second = MemoryProfileCallback(tmp_path), MemoryProfileCallback(tmp_path, False)
    first.ranks.append(1)
    assert (first.enable_on_rank(), second.enable_on_rank()) == (False, True)
    assert (second.dir, second.warn_cycles, second.ranks) == (tmp_path, False, [])
    fit(pl, "cpu", tmp_path, [first], logger=False)
    assert list(tmp_path.iterdir()) == []


def test_an_unwritable_dir_is_a_clear_error_where_it_is_needed(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=f"^dir .*{tmp_path}/file/x.*Not a directory"):
        MemoryProfileCallback(tmp_path / "file/x")
    assert MemoryProfileCallback(tmp_path / "file/x", ranks=[5]).ranks == [5]


@PACKAGES
def test_they_can_be_copied_and_pickled_even_while_they_run(device, tmp_path, package):
    callbacks, copies = (
        [MemoryMonitor(None, 2), MemoryMonitor(), MemoryProfileCallback(tmp_path)],
        [],
    )

    def during(_):
        copies[:] = pickle.loads(pickle.dumps(copy.deepcopy(callbacks)))

    package = importlib.import_module(package)
    fit(package, device, tmp_path, callbacks, during, logger=False)
    assert type(copies[0]).__module__ == "memgauge.compat.nemo"
    trainer = fit(package, device, tmp_path, copies, logger=False)
    assert "memory/peak_allocated_mem_max" in trainer.callback_metrics
    assert len(list(tmp_path.rglob("*.pickle"))) == 2


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: MemoryMonitor(["num_ooms"]), "memory_keys"),
        (lambda: MemoryMonitor({"num_ooms": 1}), "memory_keys"),
        (lambda: MemoryMonitor(None, -1), "dist_aggregate_batch_interval"),
        (lambda: MemoryProfileCallback(None), "dir"),
        (lambda: MemoryProfileCallback(".", ranks="0"), "ranks"),
    ],
)
def test_a_bad_argument_fails_at_once_by_name(make, name):
    with pytest.raises((TypeError, ValueError), match=f"^{name}"):
        make()

"""`MemgaugeCallback`, in real Lightning and Transformers trainers."""

import copy
import importlib
import pickle

import memgauge
import memgauge.lightning
import memgauge.transformers
import pytest
import torch
import transformers
from support import MiB, report
from training import by_nemos_rule, fit, run_out, scalars, spike, spikes_in, trainer_of

PEAK = "memory/step_peak_requested_mem"


def assert_spikes_differ_by(logged, mib):
    first, *_, last = logged.values()
    assert first - last == pytest.approx(mib * MiB / 1e9, abs=2e-3)


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning_logs_each_optimizer_step(device, tmp_path, package):
    window = memgauge.Window(2, 2)
    callback = memgauge.lightning.MemgaugeCallback(window=window, aggregate_every=2)
    callback = pickle.loads(pickle.dumps(copy.deepcopy(callback)))

    def during(batch):
        spike(900 - 100 * batch, device), pickle.dumps(callback)

    package = importlib.import_module(package)
    fit(package, device, tmp_path, [callback], during, accumulate_grad_batches=2)
    logged = scalars(tmp_path)
    assert list(logged[PEAK]) == [0, 1, 2, 3]
    assert_spikes_differ_by(logged[PEAK], 600)
    assert logged[f"{PEAK}_max"][3] == logged[PEAK][3]
    assert {it["steps"] for it in report(tmp_path / "memgauge")["devices"]} == {4}
    (path,) = (tmp_path / "memgauge/snapshots").iterdir()
    assert [it for it in spikes_in(path) if it > 99] == [700, 600]


def test_lightning_logs_at_its_own_interval_and_closes_on_an_exception(device, tmp_path):
    import lightning.pytorch as pl

    def during(batch):
        if batch == 7:
            run_out(device)

    callback = memgauge.lightning.MemgaugeCallback(tmp_path / "own")
    with pytest.raises(RuntimeError):
        fit(pl, device, tmp_path, [callback], during, max_steps=9, log_every_n_steps=3)
    assert list(scalars(tmp_path)[PEAK]) == [2, 5]
    assert "The job raised an exception after step 7." in report(tmp_path / "own")["notes"]


def test_transformers_logs_beside_the_loss_and_keeps_its_console_short(device, tmp_path, capsys):
    sizes, seen = iter(range(900, 0, -100)), []

    class Witness(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            seen.append(torch.cuda.memory_stats())

    callbacks = [memgauge.transformers.MemgaugeCallback(), Witness()]
    during = lambda: spike(next(sizes), device)  # noqa: E731
    trainer = trainer_of(device, tmp_path, callbacks, during, gradient_accumulation_steps=2)
    result = trainer.train()

    logged = scalars(tmp_path)
    assert list(logged[f"train/{PEAK}"]) == list(logged["train/loss"]) == [1, 2, 3, 4]
    assert_spikes_differ_by(logged[f"train/{PEAK}"], 600)
    assert by_nemos_rule(seen[3]).items() <= trainer.state.log_history[3].items()
    assert PEAK not in result.metrics | trainer.evaluate()
    printed = capsys.readouterr().out
    assert ("loss" in printed, "memory/" in printed) == (True, False)
    found = report(tmp_path / "memgauge")
    assert {it["steps"] for it in found["devices"]} == {4}
    assert not any("still running" in note for note in found["notes"])


@pytest.mark.parametrize("module", [memgauge.lightning, memgauge.transformers])
def test_a_bad_argument_fails_at_once_by_name(module):
    with pytest.raises(ValueError, match=r"^aggregate_every"):
        module.MemgaugeCallback(aggregate_every=0)
    with pytest.raises(TypeError, match="windows"):
        module.MemgaugeCallback(windows=None)

"""The collector under Lightning and Transformers, and NeMo's and Cosmos's callbacks for it."""

import copy
import gc
import importlib
import inspect
import pickle

import lightning.pytorch as pl
import memgauge.lightning
import memgauge.transformers
import pytest
import torch
from memgauge.compat import cosmos
from memgauge.compat.nemo import GarbageCollectionCallback, MemoryProfileCallback
from test_gc import Knot, Littering, full_collections, the_collector_is_left_as_it_was_found  # noqa: F401
from training import fit, spike, trainer_of


def workers_collect():
    loader = torch.utils.data.DataLoader(
        Littering(), None, num_workers=1, multiprocessing_context="fork"
    )
    enabled, alive = next(iter(loader))
    return enabled and alive < 15_000


def logged(caplog):
    return [it.message for it in caplog.records if it.name == "memgauge"]


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_nemos_collects_once_a_step_and_counts_validation_across_runs(tmp_path, caplog, package):
    callback = pickle.loads(pickle.dumps(copy.deepcopy(GarbageCollectionCallback(2, 4))))
    assert gc.isenabled()
    states = []
    options = {"accumulate_grad_batches": 2, "val_check_interval": 4, "logger": False}
    during = lambda _: states.append(gc.isenabled())  # noqa: E731
    with full_collections(gc.isenabled) as seen:
        fit(importlib.import_module(package), "cpu", tmp_path, [callback], during, 2, **options)
    when = [line.split(" at ")[1].split(",")[0] for line in logged(caplog)]
    validation = [f"validation step {step}" for step in (4, 8, 12)]
    assert when == ["training step 2", validation[0], "training step 4", *validation[1:]]
    assert (states, seen.count(False), callback.validation_global_step) == ([False] * 8, 5, 12)


def test_nemos_leaves_workers_collecting_and_ends_with_an_exception(tmp_path):
    def during(_):
        raise KeyError(gc.isenabled(), workers_collect())

    with pytest.raises(KeyError, match="False, True"):
        fit(pl, "cpu", tmp_path, [GarbageCollectionCallback(5, 5)], during, logger=False)


@pytest.mark.parametrize("kind", [AssertionError, ValueError])
def test_nemos_refuses_an_interval_below_one(kind):
    with pytest.raises(kind, match=r"^gc_interval_val"):
        GarbageCollectionCallback(1, 0)


@pytest.mark.parametrize("warn_cycles", [True, False])
def test_warn_cycles_gives_the_loop_and_keeps_its_report(device, tmp_path, caplog, warn_cycles):
    callbacks = [GarbageCollectionCallback(1, 1), MemoryProfileCallback(tmp_path, warn_cycles)]
    fit(pl, device, tmp_path, callbacks, lambda _: Knot(spike(3, device)), logger=False)
    warned = [line for line in logged(caplog) if "`Knot.me -> Knot`, holding `.load`" in line]
    kept = [path.read_text().strip() for path in tmp_path.glob("memory_cycles-rank0.txt")]
    assert len(warned) == len(kept) == warn_cycles
    assert all(text in line for text, line in zip(kept, warned, strict=True))


def deep_collections(note):
    """Notes each collection of the whole heap while automatic ones are off."""
    return full_collections(
        lambda: None if gc.isenabled() or gc.get_freeze_count() > 5000 else note()
    )


@pytest.mark.parametrize("pause", ["validation", "checkpoint"])
def test_lightnings_callback_collects_deeply_after_a_pause(tmp_path, pause):
    callback = memgauge.lightning.MemgaugeCallback(gc=memgauge.GcSchedule(warm_up=1))
    callbacks, batches, options = (
        [callback, GarbageCollectionCallback(99, 99)],
        [],
        {"logger": False},
    )
    if pause == "validation":
        options |= {"loaders": 1, "val_check_interval": 3}
    else:
        callbacks.append(pl.callbacks.ModelCheckpoint(every_n_train_steps=3))
        options |= {"enable_checkpointing": True}
    with deep_collections(lambda: len(batches)) as seen:
        fit(pl, "cpu", tmp_path, callbacks, batches.append, max_steps=5, **options)
    assert [it for it in seen if it] == [1, 3]


@pytest.mark.parametrize("pause", ["eval", "save"])
def test_the_transformers_callback_collects_deeply_after_a_pause(tmp_path, pause):
    callback = memgauge.transformers.MemgaugeCallback(gc=memgauge.GcSchedule(warm_up=1))
    options = {f"{pause}_strategy": "steps", f"{pause}_steps": 3, "max_steps": 5}
    trainer = trainer_of("cpu", tmp_path, [callback], lambda: None, **options)
    with deep_collections(lambda: trainer.state.global_step) as seen:
        trainer.train()
    assert [it for it in seen if it] == [3]


def steps(callback, count):
    """For each iteration, the counter and whether automatic collection is on."""
    states = []
    for iteration in range(1, count + 1):
        callback.on_training_step_end(None, {}, {}, 0.0, iteration=iteration)
        states.append((callback.counter, gc.isenabled()))
    return states


@pytest.mark.parametrize(
    ("arguments", "counters"),
    [
        ((3,), [0, 0, 1, 1, 1, 2, 2]),
        ((3, 1, True, True), [1, 1, 2, 2, 2, 3, 3]),
        ((2, 2), [1, 1, 1, 2, 3, 3, 3]),
        ((0, 1, False, True), [0] * 7),
    ],
)
def test_cosmos_fires_when_the_original_does(arguments, counters):
    callback = cosmos.ManualGarbageCollection(*arguments, warm_up=0)
    assert steps(callback, 7) == [(counter, True) for counter in counters]
    assert (callback.every_n, callback.warm, callback.barrier_after_run) == (arguments[0], 0, False)


def test_cosmos_takes_over_at_its_warm_up_and_gives_back_at_the_end(device, caplog):
    callback = cosmos.ManualGarbageCollection(every_n=2, warm_up=2)
    cosmos.trigger_manual_gc("too early")
    assert steps(callback, 6) == [
        (0, True),
        (1, True),
        (1, True),
        (2, False),
        (2, False),
        (3, False),
    ]
    Knot(spike(500, device))
    cosmos.trigger_manual_gc(source="a test")
    assert (len(Knot.alive), torch.cuda.memory_reserved() < 500 << 20) == (0, True)
    assert device == "cuda" or workers_collect()
    callback.on_train_end(None, iteration=6)
    off, *collections = logged(caplog)
    assert "now off" in off
    assert [line.split(" for ")[1].split(" in ")[0] for line in collections] == [
        "iteration 4",
        "iteration 6",
        "a test",
    ]


def test_cosmos_refuses_no_interval_and_takes_its_own_defaults_back():
    with pytest.raises(ValueError, match=r"^every_n"):
        cosmos.ManualGarbageCollection()
    parameters = inspect.signature(cosmos.ManualGarbageCollection).parameters
    defaults = {name: it.default for name, it in parameters.items()}
    assert all(type(it) in (int, bool, type(None)) for it in defaults.values())
    assert cosmos.ManualGarbageCollection(**defaults | {"every_n": 5}).warm == 5


def test_cosmos_is_a_callback_of_the_installed_package_and_is_undone_at_exit(job):
    (package := job.folder / "cosmos_predict2/_src/imaginaire/utils").mkdir(parents=True)
    (package / "callback.py").write_text("class Callback:\n    def on_train_start(self): pass\n")
    source = """
        import atexit, gc
        atexit.register(lambda: print(gc.isenabled()))
        from memgauge.compat.cosmos import ManualGarbageCollection
        from cosmos_predict2._src.imaginaire.utils.callback import Callback
        callback = ManualGarbageCollection(1, warm_up=1)
        callback.on_training_step_end(None, None, None, None, iteration=1)
        print(isinstance(callback, Callback), gc.isenabled())
    """
    result = job.write(source, prelude="").python()
    assert result.stdout.split() == ["True", "False", "True"]
    assert "memgauge: warning: Automatic garbage collection is now off." in result.stderr

"""The replacements inside NeMo, Cosmos and MindSpeed-MM. `make test-frameworks` runs these.

`COSMOS_PREDICT2`, `COSMOS_PREDICT25` and `MINDSPEED_MM` name the folders of those sources.
"""

import json
import os
import re

import pytest
from manual import saved_as
from support import report, warnings

pytestmark = [
    pytest.mark.skipif(not os.getenv("MEMGAUGE_FRAMEWORKS"), reason="see `make test-frameworks`"),
    pytest.mark.cold,
]

OFFLINE = {"WANDB_MODE": "disabled", "HF_HUB_OFFLINE": "1"}


def results(result):
    """What the job has printed with `tell`."""
    return [json.loads(it) for it in re.findall(r"^TOLD (.*)", result.stdout, re.M)]


def write(job, source):
    job.write(
        source, 'import json, os, sys, torch\ntell = lambda *it: print("\\nTOLD", json.dumps(it))\n'
    )
    return job


def source_of(variable):
    return {**OFFLINE, "PYTHONPATH": os.getenv(variable) or pytest.skip(f"{variable} is not set")}


def test_nemo_trains_with_all_three_and_aggregates_at_the_interval(job):
    result = job.copy("nemo_gpt.py").dry_run("--steps=20", "--allow-write=.", env=OFFLINE)
    (found,) = results(result)
    assert found == {"metrics": [36, 9, 36, 9], "automatic": [False] * 4, "after": True}
    assert len(re.findall("Ran garbage collection at training", result.stdout + result.stderr)) == 2
    assert report(job.folder / "mem")["devices"][0]["events"] > 1000
    assert (warnings(result), job.report()["outcome"]) == ([], "finished")


@pytest.mark.parametrize("how", ["objects", "configs"])
def test_a_checkpoints_context_loads_in_another_process(job, how):
    write(
        job,
        f"""
        import pathlib, fiddle, nemo_run as run
        from memgauge.compat import nemo as ours
        from nemo import lightning as nl
        from nemo.lightning import io
        from nemo.collections import llm
        make = run.Config if {how == "configs"} else lambda kind, **options: kind(**options)
        trainer = make(nl.Trainer, accelerator="cpu", logger=False, callbacks=[
            make(ours.MemoryProfileCallback, dir=pathlib.Path("mem"), ranks=range(2)),
            make(ours.MemoryMonitor, dist_aggregate_batch_interval=5),
            make(ours.GarbageCollectionCallback, gc_interval_train=6, gc_interval_val=7),
        ])
        model = llm.GPTModel(llm.GPTConfig(num_layers=1, hidden_size=32, num_attention_heads=2))
        io.TrainerContext(model, fiddle.build(trainer), {{}}).io_dump("context", ["model"])
    """,
    ).python(env=OFFLINE)
    result = write(
        job,
        """
        from nemo.lightning import io
        profile, monitor, collection = io.load_context("context").trainer.callbacks[:3]
        tell(type(profile).__module__, isinstance(profile, io.IOMixin), profile.dir, profile.ranks,
             monitor.dist_aggregate_batch_interval, collection.gc_interval_val)
    """,
    ).python(env=OFFLINE)
    assert results(result) == [["memgauge.compat.nemo", True, "mem", [0, 1], 5, 7]]


def test_a_recipe_gets_the_replacements_and_nemo_run_sets_their_arguments(job):
    (job.folder / "recipe.py").write_text(saved_as("recipe.py"))
    result = write(
        job,
        """
        import fiddle, nemo_run as run
        from nemo.lightning.pytorch.callbacks import MemoryMonitor
        from nemo_run.cli.cli_parser import parse_cli_args
        from recipe import recipe, replace_callbacks
        tell(sum("memgauge" in it.__fn_or_cls__.__module__ for it in recipe.trainer.callbacks))
        recipe.trainer.callbacks.append(run.Config(MemoryMonitor))
        callbacks = replace_callbacks(recipe).trainer.callbacks
        ours = {it.__fn_or_cls__.__name__: place for place, it in enumerate(callbacks)
                if it.__fn_or_cls__.__module__ == "memgauge.compat.nemo"}
        changes = {
            "GarbageCollectionCallback": ["gc_interval_train=9"],
            "MemoryMonitor": ["dist_aggregate_batch_interval=4", "memory_keys={'num_ooms':'n'}"],
            "MemoryProfileCallback": ["dir=other", "warn_cycles=False", "ranks=[0,3]"],
        }
        words = [f"trainer.callbacks[{ours[key]}].{it}" for key in changes for it in changes[key]]
        callbacks = parse_cli_args(recipe, words).trainer.callbacks
        for name in changes:
            built = vars(fiddle.build(callbacks[ours[name]]))
            tell(*(it for key, it in built.items() if key[0] != "_"))
    """,
    ).python(env=OFFLINE)
    assert results(result) == [[2], [9, 100, 0], [{"num_ooms": "n"}, 4], ["other", False, [0, 3]]]


@pytest.mark.parametrize(
    ("variable", "package"),
    [("COSMOS_PREDICT2", "imaginaire"), ("COSMOS_PREDICT25", "cosmos_predict2._src.imaginaire")],
)
def test_cosmos_collects_on_schedule_and_logs_the_notice(job, variable, package):
    env = {**source_of(variable), "IMAGINAIRE_OUTPUT_ROOT": str(job.folder / "out")}
    result = write(
        job,
        f"""
        import gc
        from memgauge.compat.cosmos import ManualGarbageCollection
        from {package} import config, lazy_config, model
        automatic = []
        class Model(model.ImaginaireModel):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.ones(64))
            def init_optimizer_scheduler(self, *_):
                optimizer = torch.optim.SGD(self.parameters())
                return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)
            def training_step(self, batch, iteration):
                automatic.append(gc.isenabled())
                return {{}}, self.weight @ batch["row"]
        unused = dict.fromkeys("model optimizer scheduler dataloader_train dataloader_val".split())
        settings = config.Config(**unused)
        settings.job.project, settings.job.group, settings.job.name = "a", "b", "c"
        settings.trainer.max_iter, settings.trainer.run_validation = 6, False
        callback = lazy_config.LazyCall(ManualGarbageCollection)(every_n=3, warm_up=1)
        flags = {{"allow_objects": True}}
        settings.trainer.callbacks = lazy_config.LazyDict({{"gc": callback}}, flags=flags)
        settings.freeze()
        settings.trainer.type(settings).train(Model(), [{{"row": torch.ones(64)}}] * 9, None)
        tell(*automatic, gc.isenabled())
    """,
    ).dry_run("--world-size=2", "--rank=0", "--steps=20", "--allow-write=out", env=env)
    assert results(result) == [[True] * 3 + [False] * 3 + [True]]
    log = (job.folder / "out/a/b/c/stdout.log").read_text()
    assert log.count("Automatic garbage collection is now off") == 1
    assert re.findall(r"Collected garbage for iteration (\d+)", log) == ["3", "6"]


def peak_lines(result):
    lines = re.findall(r"^step: .*", result.stdout, re.M)
    return [[(name, int(it)) for name, it in re.findall(r"(\w+): (\d+)", line)] for line in lines]


def test_the_line_of_mindspeeds_megatron_backend_has_the_pipeline_rank(job):
    result = write(
        job,
        """
        from megatron.core import parallel_state
        from memgauge.compat.mindspeed import MemoryProfilerConfig, memory_profiler
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.distributed.init_process_group("nccl")
        parallel_state.initialize_model_parallel(2, 2)
        torch.ones(1, device="cuda")
        memory_profiler.reset(MemoryProfilerConfig(mem_info=True))
        memory_profiler.step()
    """,
    ).dry_run("--world-size=8", "--rank=6")
    ranks = [("global_rank", 6), ("pp_rank", 1), ("tp_rank", 0), ("dp_rank", 1)]
    assert peak_lines(result)[0][1:5] == ranks


def test_mindspeeds_own_arguments_give_the_snapshot_and_the_line_of_its_profiler(job):
    result = write(
        job,
        """
        import glob, pickle, types
        # Its patches of Transformers need a package that is not on the index.
        sys.modules["mindspeed_mm.fsdp.ops"] = types.SimpleNamespace(apply_ops_patch=int)
        from mindspeed_mm.fsdp.distributed import parallel_state
        from mindspeed_mm.fsdp.params import tools_args
        from mindspeed_mm.fsdp.tools import memory_profiler as original
        from memgauge.compat import mindspeed
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.distributed.init_process_group("nccl")
        parallel_state.init_parallel_state(data_parallel_size=2, fully_shard_parallel_size=2,
                                           tensor_parallel_size=2)
        torch.ones(1, device="cuda")
        for module in (original, mindspeed):
            os.mkdir(folder := module.__name__)
            settings = {"enable": True, "start_step": 2, "end_step": 4, "save_path": folder,
                        "dump_ranks": [3], "stacks": "python", "mem_info": True}
            tools = tools_args.ToolsArguments(memory_profile=settings)
            module.memory_profiler.reset(tools.memory_profile)
            for size in range(1, 6):
                module.memory_profiler.step()
                torch.empty(size << 20, dtype=torch.uint8, device="cuda")
            (path,) = glob.glob(f"{folder}/snapshot_*_3.pickle")
            entries = pickle.load(open(path, "rb"))["device_traces"][3]
            tell(*(it["size"] >> 20 for it in entries if it["action"] == "alloc"))
    """,
    ).dry_run(
        "--world-size=4", "--rank=3", env={**source_of("MINDSPEED_MM"), "NON_MEGATRON": "true"}
    )
    assert results(result) == [[2, 3]] * 2
    lines = [[*line[:4], line[-1]] for line in peak_lines(result)]
    assert len(lines) == 12
    assert lines[1:6] == lines[7:]

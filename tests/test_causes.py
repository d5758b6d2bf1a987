"""Each known mistake is named with its line and its cure, and its cured form gets no finding.

In each job, `# the fault` marks the line that the report must name.
"""

import pytest
from support import PRELUDE, kinds

START = """
from torch import nn
from memgauge._heap import keepers
keepers._SECONDS = 60  # A busy machine must not cut the search for holders short.
FIXED = "--fixed" in sys.argv
def rows(count, width=1024): return torch.randn(count, width, device="cuda")
def stack(depth, width=1024):
    with torch.device("cuda"):
        pairs = [(nn.Linear(width, width), nn.GELU()) for _ in range(depth)]
    return nn.Sequential(*(layer for pair in pairs for layer in pair))
def train(model, optimizer, x):
    model(x).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""

# Each has the kind of its cause, a word of its cure, and its code. The GPU has 2 GiB.
JOBS = {
    "a metric keeps every prediction": ("kept_tensors", "Reset", """
        class Metric:
            def __init__(self): self.seen = []
        model, metric = stack(1), Metric()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(25):
            output = model(rows(32768))
            metric.seen.append(output.detach())  # the fault
            output.mean().backward()
            optimizer.step()
            if FIXED: metric.seen.clear()
    """),
    "hooks leave their outputs on many models": ("kept_tensors", "Reset", """
        def remember(module, inputs, output):
            module.last = output.clone()  # the fault
        models = [stack(1) for _ in range(20)]
        for model in models:
            model[0].register_forward_hook(remember)
            with torch.no_grad(): model(rows(32768))
            if FIXED: del model[0].last
    """),
    "slices keep their tensors": ("kept_views", ".clone()", """
        model, features = stack(1), []
        with torch.no_grad():
            for _ in range(25):
                first = model(rows(32768))[:1]
                features.append(first.clone() if FIXED else first)  # the fault
    """),
    "a state is never detached": ("kept_graphs", ".detach()", """
        cell, state = stack(1), rows(16384)
        for _ in range(40):
            state = cell(state.detach() if FIXED else state)  # the fault
            if FIXED: state.mean().backward()
    """),
    "a pack hook returns its argument": ("kept_graphs", "pack hook", """
        model = nn.Sequential(stack(1), nn.Tanh())
        def pack(x): return x.detach() if FIXED else x
        for _ in range(20):
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):  # the fault
                output = model(rows(16384))
            if FIXED: output.mean().backward()
    """),
    "outputs are joined": ("joined_tensor", "before you add it", """
        model, joined = stack(1), rows(0).cpu() if FIXED else rows(0)
        with torch.no_grad():
            for _ in range(1 if FIXED else 12):
                output = model(rows(40000))
                joined = torch.cat([joined, output.to(joined.device)])  # the fault
    """),
    "a retry runs in the handler": ("traceback", "`except`", """
        model = stack(12)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            try:
                train(model, optimizer, rows(24000))
            except torch.OutOfMemoryError:
                if not FIXED:
                    train(model, optimizer, rows(12000))  # the fault
            if FIXED: train(model, optimizer, rows(12000))
    """),
    "a frozen cycle": ("frozen_garbage", "gc.unfreeze()", """
        import gc
        class Engine:
            def __init__(self): self.cache, self.itself = spike(1200, "cuda"), self
        engine = Engine()
        gc.freeze()  # the fault
        del engine
        if FIXED: gc.unfreeze()
        gc.collect()
        engine = Engine()
    """),
    "a function keeps its output on ctx": ("garbage", "save_for_backward", """
        import gc
        gc.disable()
        class Squash(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                y = x.tanh()
                if not FIXED:
                    ctx.y = y  # the fault
                return y
            @staticmethod
            def backward(ctx, gradient): return gradient
        model = stack(1)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(25):
            train(lambda x: Squash.apply(model(x)), optimizer, rows(32768))
    """),
    "a cache keeps old models": ("unused_model", "Drop every reference", """
        import functools
        @functools.lru_cache(0 if FIXED else None)  # the fault
        def width(model): return model[0].in_features
        def fold():
            model = stack(4, 4096)
            train(model, torch.optim.SGD(model.parameters()), rows(8, width(model)))
        for _ in range(9): fold()
    """),
    "a checkpoint stays on the device": ("loaded_checkpoint", "map_location", """
        model = stack(4, 4096)
        torch.save(model.state_dict(), "model.pt")
        checkpoint = torch.load("model.pt", map_location="cpu" if FIXED else None)  # the fault
        model.load_state_dict(checkpoint)
        train(model, torch.optim.SGD(model.parameters()), rows(10000, 4096))
    """),
    "an evaluation builds graphs": ("graph_without_backward", "torch.no_grad()", """
        model = stack(6)
        train(model, torch.optim.SGD(model.parameters()), rows(8))
        model.eval()
        with torch.set_grad_enabled(not FIXED):
            for _ in range(4):
                scores = model(rows(24000))  # the fault
    """),
    "checkpointing in eval mode": ("idle_checkpointing", "model.train()", """
        from torch.utils.checkpoint import checkpoint
        class Body(nn.Module):
            def __init__(self):
                super().__init__()
                self.gradient_checkpointing = True
                self.layers = nn.ModuleList(stack(3) for _ in range(8))
            def forward(self, x):
                for layer in self.layers:
                    x = checkpoint(layer, x, use_reentrant=False) if self.training else layer(x)
                return x
        model = Body()
        if not FIXED: model.eval()  # the fault
        train(model, torch.optim.SGD(model.parameters()), rows(16384))
    """),
    "one long sample": ("outsized_iteration", "Cap the length", """
        model = stack(4)
        optimizer = torch.optim.SGD(model.parameters())
        for length in [900, 1000, 800, 950, 1000 if FIXED else 9000, 900]:
            x = torch.randn(8, length, 1024, device="cuda")  # the fault
            train(model, optimizer, x)
    """),
    "the logits of every position": ("logits", "before the head", """
        body, head = stack(1, 256).half(), nn.Linear(256, 50000).cuda().half()
        with torch.no_grad():
            hidden = body(rows(8000, 256).half()[None])
            logits = head(hidden[:, -1:] if FIXED else hidden).float()  # the fault
    """),
    "attention with five dimensions": ("attention_scores", "four dimensions", """
        q = torch.randn(2, 2, 8, 4096, 64, device="cuda", requires_grad=True)
        q = q.flatten(0, 1) if FIXED else q
        nn.functional.scaled_dot_product_attention(q, q, q).sum().backward()  # the fault
    """),
    "a dense mask": ("dense_mask", "is_causal", """
        position = torch.arange(50000, device="cuda")
        mask = position if FIXED else position[:, None] >= position  # the fault
    """),
    "an accidental broadcast": ("outsized_tensor", "broadcast", """
        predicted, target = rows(30000, 1), rows(30000, 1)[:, 0]
        error = (predicted[:, 0] if FIXED else predicted) - target  # the fault
    """),
    "the temporaries of foreach": ("optimizer_temporaries", "fused=True", """
        model = stack(7, 4096)
        optimizer = torch.optim.Adam(model.parameters(), fused=FIXED or None)  # the fault
        for _ in range(2): train(model, optimizer, rows(8, 4096))
    """),
    "a pool for each CUDA graph": ("graph_pools", "graph_pool_handle", """
        model, x, graphs = stack(2).requires_grad_(False), rows(32768), []
        pool = torch.cuda.graph_pool_handle() if FIXED else None
        for count in range(32768, 20000, -1024):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool):  # the fault
                result = model(x[:count]).sum(1)
            graphs.append((graph, result))
    """),
    "a small block in a large segment": ("fragmentation", "expandable_segments", """
        spike(1200, "cuda")
        if FIXED: torch.cuda.empty_cache()
        small = torch.empty(4 << 20, device="cuda")  # the fault
        spike(1400, "cuda")
    """),
    "the buckets of DDP": ("ddp_buckets", "gradient_as_bucket_view", """
        torch.distributed.init_process_group("nccl")
        from torch.nn.parallel import DistributedDataParallel
        model = DistributedDataParallel(stack(7, 4096), gradient_as_bucket_view=FIXED)  # the fault
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        for _ in range(2):
            model(rows(8, 4096)).mean().backward()
            optimizer.step()
    """),
    "FSDP with one unit": ("fsdp_one_unit", "Wrap each layer", """
        from torch.distributed import fsdp
        torch.distributed.init_process_group("nccl")
        model = stack(12, 4096)
        policy = fsdp.wrap.ModuleWrapPolicy([nn.Linear]) if FIXED else None
        model = fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy)  # the fault
        train(model, torch.optim.SGD(model.parameters()), rows(8, 4096))
    """),
}  # fmt: skip


def dry_run(job, source, *options, is_fixed=False, code=0):
    ranks = ["--world-size=4"] if "init_process_group" in source else []
    options = ["--capacity=2GiB", "--overhead=0", "--steps=50", *ranks, *options]
    job.write(source, prelude=PRELUDE + START)
    return job.dry_run(*options, arguments=["--fixed"] * is_fixed, code=code)


@pytest.mark.parametrize("name", JOBS)
def test_a_mistake_is_named_and_its_cure_works(job, name):
    kind, cure, source = JOBS[name]
    result = dry_run(job, source, code=1)
    gpu = job.gpu()
    first = gpu["last_oom"]["causes"][0]
    assert (first["kind"], first["site"]["line"]) == (kind, job.line("# the fault")), first
    assert cure in first["message"]
    assert cure in " ".join((result.stdout + result.stderr).split())
    assert gpu["fit"]["needed_bytes"] > gpu["capacity_bytes"]

    dry_run(job, source, is_fixed=True)
    assert kinds(job.report()) == []
    if kind == "traceback":
        # The first attempt still fails, and its activations make the peak.
        assert job.gpu()["ooms"] == 3
        assert job.gpu()["holders"][0]["kind"] == "activations"


def test_a_full_device_gets_no_advice_that_does_not_apply(job):
    source = """
    model = stack(2)
    with torch.no_grad(): model(torch.randn(1, 200_000, 1024, device="cuda"))
    """
    dry_run(job, source, code=1)
    (cause,) = job.gpu()["last_oom"]["causes"]
    assert cause["kind"] == "temporaries"
    assert not any(word in cause["message"] for word in ["batch", "checkpointing", "FSDP"])
    assert job.gpu()["advice"] == []


def test_what_a_job_needs_is_a_device_on_which_it_just_fits(job):
    source = """
    model = stack(10, 4096)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2): train(model, optimizer, rows(512, 4096))
    """
    dry_run(job, source, code=1)
    needed = job.gpu()["fit"]["needed_bytes"]
    result = job.dry_run(f"--capacity={needed}", "--overhead=0")
    assert "under 2% of the device" in " ".join((result.stdout + result.stderr).split())
    job.dry_run(f"--capacity={needed - (needed >> 6)}", "--overhead=0", code=1)


# These jobs fit, and each has the kind of its finding.
FINDINGS = {
    "stranded_cache": """
        model, x = stack(4), rows(8192)
        optimizer = torch.optim.SGD(model.parameters())
        side = torch.cuda.current_stream() if FIXED else None
        with torch.cuda.stream(side or torch.cuda.Stream()):  # the fault
            train(model, optimizer, x)
        for _ in range(4): train(model, optimizer, x)
    """,
    "pinned_rounding": """
        size = (128 if FIXED else 130) << 20
        buffers = [torch.empty(size, dtype=torch.uint8, pin_memory=True) for _ in "ab"]  # the fault
        rows(1)
    """,
}


@pytest.mark.parametrize("kind", FINDINGS)
def test_a_mistake_in_a_job_that_fits_is_a_finding(job, kind):
    dry_run(job, FINDINGS[kind])
    (finding,) = job.report()["findings"]
    assert (finding["kind"], finding["site"]["line"]) == (kind, job.line("# the fault"))
    dry_run(job, FINDINGS[kind], is_fixed=True)
    assert kinds(job.report()) == []


def test_a_checkpoint_that_is_loaded_onto_the_gpu_of_another_rank(job):
    source = """
    torch.distributed.init_process_group("nccl")
    torch.cuda.set_device(2)
    state = torch.load("big.pt", map_location="cpu" if FIXED else None)  # the fault
    model = stack(1)
    train(model, torch.optim.SGD(model.parameters()), rows(8))
    """
    job.write('torch.save(spike(8, "cuda"), "big.pt")').dry_run("--allow-write=.")
    dry_run(job, source, "--rank=2")
    (finding,) = job.report()["findings"]
    assert (finding["kind"], finding["site"]["line"]) == ("wrong_device", job.line("# the fault"))
    assert "map_location" in finding["message"]
    dry_run(job, source, "--rank=2", is_fixed=True)
    assert kinds(job.report()) == []


@pytest.mark.slow
def test_a_trainer_that_joins_the_logits_of_an_evaluation(job):
    source = """
    import transformers
    class Model(nn.Linear):
        def forward(self, x, labels):
            logits = super().forward(x)
            return {"loss": logits.mean(), "logits": logits}
    trainer = transformers.Trainer(
        Model(8, 32768),
        transformers.TrainingArguments("out", per_device_eval_batch_size=1, report_to="none"),
        eval_dataset=[{"x": torch.ones(1024, 8), "labels": 0}] * 12,
        compute_metrics=lambda result: {},
        preprocess_logits_for_metrics=(lambda logits, _: logits.argmax(-1)) if FIXED else None,
    )
    trainer.evaluate()
    """
    dry_run(job, source, code=1)
    first = job.gpu()["last_oom"]["causes"][0]
    assert (first["kind"], first["site"]["line"]) == ("joined_tensor", job.line("compute_metrics"))
    assert "preprocess_logits_for_metrics" in first["message"]
    dry_run(job, source, is_fixed=True)
    assert kinds(job.report()) == []


def test_a_block_mask_is_dense_only_if_it_is_not_compiled(job):
    source = """
    from torch.nn.attention.flex_attention import create_block_mask
    build = torch.compile(create_block_mask) if FIXED else create_block_mask
    mask = build(lambda b, h, q, k: q >= k, 1, 1, 49152, 49152)  # the fault
    """
    dry_run(job, source, code=1)
    first = job.gpu()["last_oom"]["causes"][0]
    assert (first["kind"], first["site"]["line"]) == ("dense_mask", job.line("# the fault"))
    assert "torch.compile(create_block_mask)" in first["message"]
    dry_run(job, source, is_fixed=True)
    assert job.gpu()["holders"][0]["site"]["line"] == job.line("# the fault")
    assert kinds(job.report()) == []

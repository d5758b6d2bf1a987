"""`torch.compile` and Triton in a dry run."""

import json

import pytest
from support import MiB, allocations, cli

MODEL = """
    from torch import nn
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.act, self.down = nn.Linear(256, 2048), nn.GELU(), nn.Linear(2048, 256)
        def forward(self, x):
            hidden = self.act(self.up(x))
            return self.down(hidden)
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(256, 4001)
        def forward(self, x):
            return self.head(self.blocks(x)).float().logsumexp(-1).mean()
    model = Model().to("cuda", torch.bfloat16)
    x = torch.ones(8192, 256, device="cuda", dtype=torch.bfloat16)
"""
HIDDEN_BYTES = 8192 * 2048 * 2


def files(folder):
    return [it for it in folder.rglob("*") if it.is_file()]


@pytest.mark.cold
@pytest.mark.slow
def test_inductor_plans_the_memory_and_a_cache_of_our_own_changes_no_figure(job):
    (theirs := job.folder / "theirs").mkdir()
    job.write(f"""{MODEL}
    from torch._dynamo.utils import counters
    for run in (torch.compile(model), model):
        torch.cuda.reset_peak_memory_stats()
        run(x).backward()
        print(torch.cuda.max_memory_allocated(), end=" ")
    print(counters["inductor"]["fxgraph_cache_hit"])
    """)
    names = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "PYTORCH_KERNEL_CACHE_PATH", "HOME")
    env = {"XDG_CACHE_HOME": str(job.folder / "cache"), **dict.fromkeys(names, str(theirs))}
    runs = []
    for cache_hits in (0, 2):
        result = job.dry_run(env=env)
        compiled, eager, hits = map(int, result.stdout.split()[:3])
        # Fused kernels never store the float32 logits.
        assert (compiled < eager - 8192 * 4001 * 4, hits) == (True, cache_hits)
        assert "torch.compile is compiling graph 1" in result.stderr
        assert "whether to pad a matrix" in " ".join(result.stdout.split())
        rows = [it for it in allocations(job.out, "cuda") if it.bytes > 512]
        first = job.line("class Block")
        rows = [it for it in rows if it.phase != "other"]
        places = {(it.layer, it.forward_line and it.forward_line - first) for it in rows}
        runs.append((job.gpu()["fit"], [it.bytes for it in rows], places))
        # The cached code still has the old numbers of the lines.
        job.script.write_text("\n" * 50 + job.script.read_text())
    assert runs[0] == runs[1]
    assert "[8192, 4008]" in {it.shape for it in rows}
    assert (files(theirs), [it.name for it in (job.folder / "cache").iterdir()]) == (
        [],
        ["memgauge"],
    )


def test_generated_code_is_attributed_to_the_users_lines_and_layers(job):
    job.write(f"""{MODEL}
    for block in model.blocks:
        block.compile()
    model.blocks(x).sum().backward()
    """).dry_run()
    rows = [it for it in allocations(job.out, "cuda") if it.bytes == HIDDEN_BYTES]
    forward = {it.layer for it in rows if it.phase == "forward" and it.shape == "[8192, 2048]"}
    assert forward == {f"blocks.{at}.{name}" for at in (0, 1) for name in ("up", "act")}
    backward = {(it.layer, it.forward_line) for it in rows if it.phase == "backward"}
    assert ("blocks.0.down", job.line("return self.down")) in backward
    peak = json.loads(cli("peak", "--json", job.out).stdout)["devices"][0]["holders"]
    by_code = {it["site"]["code"]: it["bytes"] for it in peak}
    assert by_code["hidden = self.act(self.up(x))"] >= 2 * HIDDEN_BYTES


def test_autotuning_takes_the_usual_kernels_and_cuda_graphs_get_their_pool(job):
    result = job.write("""
        layer = torch.nn.Linear(1024, 1024).cuda()
        run = torch.compile(lambda x: layer(x).relu(), mode="max-autotune")
        with torch.no_grad():
            for _ in range(4):
                y = run(torch.ones(8192, 1024, device="cuda"))
        pools = {tuple(it["segment_pool_id"]) for it in torch.cuda.memory_snapshot()}
        print(len(pools))
    """).dry_run()
    assert result.stdout.startswith("2\n")
    fit = job.gpu()["fit"]
    assert fit["needed_bytes"] - fit["min_needed_bytes"] == 32 * MiB


def test_flex_attention_never_makes_its_scores(job):
    job.write("""
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention
        mask = torch.compile(create_block_mask)(lambda b, h, q, k: q >= k, None, None, 65536, 65536)
        q = torch.ones(1, 4, 65536, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        torch.compile(flex_attention)(q, q, q, block_mask=mask).sum().backward()
    """).dry_run()
    assert 5 * 32 * MiB < job.gpu()["peak_requested_bytes"] < 20 * 32 * MiB


def test_masks_and_indices_from_compiled_code_have_their_values(job):
    result = job.write("""
        router = torch.nn.Linear(64, 4).cuda()
        @torch.compile(dynamic=True)
        def route(ids, x, position):
            position += 2
            kept = ids != 0
            kept[0] = True
            token = (x.sum() + router.bias[0]).expand(1 << 21).argmax()
            return kept, (router(x).softmax(-1).topk(1).indices == 3).sum(), token
        ids, position = torch.tensor([0, 0, 5, 0, 7]).cuda(), torch.tensor([1, 2, 3]).cuda()
        kept, count, token = route(ids, torch.ones(40, 64, device="cuda"), position)
        print(ids[kept].tolist(), position.tolist(), count.item(), token.item() >> 10)
    """).dry_run()
    assert result.stdout.startswith("[0, 5, 7] [3, 4, 5] 10 1023\n")


def test_a_write_in_compiled_code_gives_its_value_or_a_guess(job):
    result = job.write("""
        @torch.library.custom_op("job::count", mutates_args=["out"])
        def count(out: torch.Tensor) -> None:
            pass
        @torch.compile
        def work(ids):
            counts, shifted = torch.zeros_like(ids), ids - 2
            count(counts)
            torch.nn.functional.relu(shifted, inplace=True)
            torch._foreach_add_([shifted], 1)
            return counts, shifted + torch.arange(4, device=0), torch.randint_like(ids, 1000)
        results = [work(torch.arange(4, device="cuda")) for _ in range(2)]
        print(results[0][1].tolist(), results[0][2].tolist() != results[1][2].tolist())
        torch.ones(4, device="cuda")[results[0][0] > 0]
    """).dry_run()
    assert result.stdout.startswith("[1, 2, 3, 5] True\n")
    assert f"A guessed value decided a shape at job.py:{job.line('> 0]')}" in result.stdout


def test_a_triton_kernel_is_skipped_but_its_tuning_takes_memory(job):
    job.write("""
        import triton, triton.language as tl
        configs = [triton.Config({"N": 32}), triton.Config({"N": 64})]
        @triton.autotune(configs, key=[], restore_value=["out"])
        @triton.jit
        def fill(out, N: tl.constexpr):
            tl.store(out + tl.arange(0, N), 1)
        fill[(1,)](spike(10, "cuda"))
        assert fill.best_config in configs
    """).dry_run()
    assert job.gpu()["peak_requested_bytes"] == (10 + 10 + 256) * MiB

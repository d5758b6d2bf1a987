"""Values in a dry run: exact from data, plausible from weights, and named if they are guessed."""

import json
import sys

import pytest
from support import MEMGAUGE, PRELUDE, ROOT, MiB, cli

EXPERTS = """
    from torch.utils.checkpoint import checkpoint
    class Experts(torch.nn.Module):
        def __init__(self, width=1024):
            super().__init__()
            self.gate = torch.nn.Linear(width, 8)
            self.up = torch.nn.ModuleList(torch.nn.Linear(width, 8 * width) for _ in range(8))
        def forward(self, x):
            chosen, total = self.gate(x).softmax(-1).topk(2).indices, 0
            for number, up in enumerate(self.up):
                rows, _ = torch.where(chosen == number)
                counts.append(len(rows))
                total = total + up(x[rows]).relu().sum()
            return total
    counts, model = [], Experts().cuda()
    x = torch.randn(16384, 1024, device="cuda", requires_grad=True)
"""


def first_lines(result):
    """The report's first paragraph, on one line. An empty line comes before it."""
    return " ".join(f"\n{result.stdout}".split("\n\n")[1].split())


def check(job, *options):
    return cli("check", job.out, *(options or ["--max-peak=1TiB"]))


def test_random_programs_give_the_shapes_and_values_that_they_give_on_the_cpu(job):
    source = (ROOT / "tests/jobs/random_programs.py").read_text()
    result = job.write(source).dry_run(arguments=["150"])
    assert result.stdout.startswith("compared 150\n")
    assert "guess" not in result.stdout + result.stderr


def test_values_reach_the_autograd_thread(job):
    result = job.write("""
        x = torch.arange(6.0, device="cuda", requires_grad=True)
        x.register_hook(lambda gradient: print(gradient.nonzero().flatten().tolist()))
        (x[x > 2] ** 2).sum().backward()
        print(x.grad.tolist())
    """).dry_run()
    assert result.stdout.splitlines()[:2] == ["[3, 4, 5]", "[0.0, 0.0, 0.0, 6.0, 8.0, 10.0]"]


def test_values_are_exact_with_the_gpu_as_the_default_device(job):
    job.write("""
        torch.set_default_device("cuda")
        assert (torch.arange(3) * 2 + 0.5).tolist() == [0.5, 2.5, 4.5]
    """).dry_run()


def test_random_numbers_follow_the_gpus_seed_and_leave_the_hosts_alone(job):
    job.write("""
        draw = lambda: [it(50, device="cuda").tolist() for it in (torch.randperm, torch.rand)]
        torch.manual_seed(1)
        state, first, second = torch.get_rng_state(), draw(), draw()
        assert first != second and sorted(first[0]) == list(range(50))
        assert torch.equal(state, torch.get_rng_state())
        torch.manual_seed(1)
        assert draw() == first
    """).dry_run()


def test_a_job_that_depends_on_no_value_makes_the_requests_that_it_makes_with_none(job):
    job.write("""
        torch.cuda.memory._record_memory_history(stacks="python", context=None)
        layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        model = torch.nn.Sequential(torch.nn.Embedding(99, 64), layer, torch.nn.Linear(64, 9))
        optimizer = torch.optim.AdamW(model.cuda().parameters())
        for _ in range(2):
            # The cache would free its casts in the order of their addresses on the host.
            with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
                (model(torch.randint(99, (8, 32)).cuda()) * 2).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step(), optimizer.zero_grad()
        events = torch.cuda.memory._snapshot()["device_traces"][0]
        print([(it["action"], it["size"]) for it in events if it["action"] != "snapshot"])
        print(torch.ones(1, device="cuda").item())
    """)
    with_values = job.dry_run().stdout.splitlines()
    # With `-E`, memgauge's Python code is not loaded.
    command = [MEMGAUGE, "dry-run", "--gpu=h100", "--", sys.executable, "-E", "job.py"]
    without = job.check(0, command).stdout.splitlines()
    assert (with_values[1], without[1]) == ("1.0", "0.0")
    assert with_values[0] == without[0]
    assert with_values[0].count("alloc") > 300


def test_a_loss_that_is_only_logged_is_finite_and_gets_no_caveat(job):
    result = job.write("""
        model = torch.nn.Linear(2048, 2048).cuda()
        optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler()
        while True:
            with torch.autocast("cuda"):
                logits = model(torch.randn(8, 2048).cuda())
                loss = torch.nn.functional.cross_entropy(logits, torch.arange(8).cuda())
            assert torch.isfinite(loss) and not logits.isnan().any()
            torch.distributions.Categorical(logits=logits)
            if torch.isnan(loss) or loss > 1000:
                sys.exit(1)
            print(loss.item(), repr(logits).count("tensor"))
            scaler.scale(loss).backward(), scaler.step(optimizer), scaler.update()
    """).dry_run()
    assert all(0 < float(line.split()[0]) < 100 for line in result.stdout.splitlines()[:3])
    assert "guess" not in result.stdout + result.stderr
    assert (job.gpu()["steps"], job.gpu()["fit"]["fits"]) == (3, True)


def test_a_guessed_count_that_changes_no_request_gets_no_caveat(job):
    result = job.write("""
        logits = torch.nn.Linear(8, 4).cuda()(torch.ones(64, 8, device="cuda"))
        print((logits.argmax(1) == torch.zeros(64, device="cuda")).sum().item())
    """).dry_run()
    assert result.stdout.startswith("16\n")
    assert "guess" not in result.stdout
    assert check(job).returncode == 0


def test_a_truncated_normal_initialisation_is_no_guess(job):
    result = job.write(
        "torch.nn.init.trunc_normal_(torch.empty(4096, 768, device='cuda'))"
    ).dry_run()
    assert "guess" not in result.stdout + result.stderr


def test_routing_is_balanced_and_the_same_when_a_checkpoint_repeats_it(job):
    result = job.write(f"""{EXPERTS}
    checkpoint(model, x, use_reentrant=False).backward()
    print(counts[:8])
    """).dry_run()
    assert json.loads(result.stdout.splitlines()[0]) == [4096] * 8
    assert first_lines(result).startswith("It fits")
    assert f"A guessed value decided a shape at job.py:{job.line('torch.where')}." in first_lines(
        result
    )
    assert check(job).returncode == 0


def test_experts_that_need_more_than_the_device_do_not_fit(job):
    result = job.write(f"{EXPERTS}\n    model(x).backward()").dry_run("--capacity=1.7GiB", code=1)
    assert first_lines(result).startswith("It does not fit")
    fit = job.gpu()["fit"]
    # Each token goes to two experts, which save 8,192 numbers for it.
    assert fit["fits"] is False
    assert fit["needed_bytes"] > 600 * MiB + 256 * MiB + 2 * 16384 * 8192 * 4


@pytest.mark.parametrize(
    ("use", "code"),
    [
        ("kept = torch.empty(len(scores[scores > 0.9]), 1 << 20, device='cuda')", 0),
        ("kept = torch.empty(len(scores[scores > 0.1]), 1 << 20, device='cuda')", 1),
        ("kept = torch.empty((scores > 0.9).sum().item(), 1 << 20, device='cuda')", 0),
        ("kept = spike(4000 if scores.mean() > 5 else 1, 'cuda')", 0),
        ("mean = scores.mean().item(); kept = spike(4000 if mean > 5 else 1, 'cuda')", 0),
        ("a = sum([it.item() for it in scores[:2]]); b = spike(4000 if a > 5 else 1, 'cuda')", 0),
    ],
)
def test_a_verdict_that_could_turn_on_a_guess_is_not_given(job, use, code):
    job.write(f"scores = torch.nn.Linear(8, 1).cuda()(torch.ones(1000, 8).cuda()).detach()\n{use}")
    lines = first_lines(job.dry_run("--capacity=3GiB", code=code))
    assert lines.startswith("The dry run cannot tell whether it fits")
    assert f"job.py:{PRELUDE.count(chr(10)) + 2}" in lines
    assert job.gpu()["fit"]["fits"] is None
    result = check(job)
    assert (result.returncode, "cannot tell" in result.stdout) == (1, True)


@pytest.mark.parametrize(("later", "fits"), [("", True), ("scores[scores > 0.9]", None)])
def test_an_assertion_about_a_guess_leaves_only_later_guesses_untried(job, later, fits):
    job.write(f"""
        scores = torch.nn.Linear(8, 1).cuda()(torch.ones(1000, 8).cuda())
        assert scores.mean() < 100
        {later}
    """).dry_run()
    assert job.gpu()["fit"]["fits"] is fits


def test_a_guessed_loss_falls_and_is_followed_to_its_comparison(job):
    result = job.write("""
        model, best = torch.nn.Linear(8, 1).cuda(), 9.0
        def evaluate():
            losses = []
            losses.append(model(torch.ones(8).cuda()).item())
            return {"loss": sum(losses) / len(losses)}
        for number in range(9):
            print(model(torch.ones(8).cuda()).item() if number > -1 else 0)
            if (score := evaluate()["loss"]) < best:
                best = score
                spike(100 * number, "cuda")
            update()
    """).dry_run()
    assert job.gpu()["peak_requested_bytes"] >= 200 * MiB
    lines = first_lines(result)
    assert f"decided a branch at job.py:{job.line('< best')}. Other guesses took no more" in lines


def test_a_limit_that_other_guesses_would_exceed_fails_the_check(job):
    job.write("""
        scores = torch.nn.Linear(8, 1).cuda()(torch.ones(1000, 8).cuda())
        kept = torch.empty(len(scores[scores > 0.9]), 1 << 20, device="cuda")
    """).dry_run()
    assert job.gpu()["fit"]["fits"] is True
    assert [check(job, f"--max-peak={it}").returncode for it in ("1GiB", "5GiB")] == [1, 0]


def test_what_a_skipped_kernel_or_a_freed_block_held_is_not_taken_as_exact(job):
    job.write(
        """
        import triton
        from memgauge._dry_run.values import memory
        @triton.jit
        def add_up(total, count, labels): pass
        total, labels = torch.zeros(4, device="cuda"), torch.arange(4, device="cuda")
        add_up[(1,)](total, count := torch.zeros_like(labels), labels)
        assert [memory.trust(it) == memory.EXACT for it in (total, count, labels)] == [0, 0, 1]
        address = labels.data_ptr()
        del labels
        again = torch.empty_like(count)
        assert (again.data_ptr(), memory.trust(again)) == (address, memory.UNKNOWN)
    """,
        prelude="import torch\n",
    ).dry_run()


def test_a_llama_builds_no_mask_and_generates_up_to_its_limit(job):
    result = job.write("""
        from transformers import LlamaConfig, LlamaForCausalLM
        attend, masks = torch.nn.functional.scaled_dot_product_attention, []
        def spy(*args, attn_mask=None, **options):
            masks.append(attn_mask is not None)
            return attend(*args, attn_mask=attn_mask, **options)
        torch.nn.functional.scaled_dot_product_attention = spy
        config = LlamaConfig(vocab_size=99, hidden_size=32, intermediate_size=32, pad_token_id=0,
                             num_hidden_layers=1, num_attention_heads=2)
        model, tokens = LlamaForCausalLM(config).cuda(), torch.full((2, 16), 5).cuda()
        model(tokens), model(tokens, attention_mask=torch.ones_like(tokens))
        model(tokens, attention_mask=torch.ones_like(tokens).triu())
        print(masks)
        for options in ({}, {"do_sample": True, "top_p": 0.9}, {"num_beams": 2}):
            print(list(model.generate(tokens, max_new_tokens=20, **options).shape))
    """).dry_run()
    assert result.stdout.splitlines()[:4] == ["[False, False, True]", *["[2, 36]"] * 3]
    assert "generation runs to its limit" in first_lines(result)
    assert job.gpu()["fit"]["fits"] is True

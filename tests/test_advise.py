"""Each cure that `advise` predicts is applied to the job, which must then peak as predicted."""

import json
import os
import re

import memgauge
import pytest
from playwright.sync_api import expect
from support import PRELUDE, ROOT, MiB, cli
from viewing import serving

GiB = 1 << 30
EVERY_MODEL = os.environ.get("MEMGAUGE_ALL_CURES")
ROUGH = ("autocast", "no_grad", "fused_attention")

# For each model: a batch whose activations make the peak, and one so small that the update does.
BATCHES = {"llama": (4, 1), "vit": (64, 2), "cnn": (64, 2)}
BATCHES |= {"hf_llama": (4, 1), "hf_vit": (64, 2), "hf_resnet": (64, 2)}


def models(*usual):
    """`make test-cures` tries every cure on every model."""
    return pytest.mark.parametrize("model", BATCHES if EVERY_MODEL else usual)


def run(job, *arguments, options=(), code=0):
    """Dry-runs `jobs/curable.py`, and returns the peak of its tensors."""
    if not job.script.exists():
        job.write((ROOT / "tests/jobs/curable.py").read_text(), PRELUDE)
    job.cold = "--world-size" in options
    job.dry_run(*options, arguments=arguments, code=code)
    return max(it["peak_requested_bytes"] for it in job.report()["devices"] if it["simulated"])


def advise(path, *options):
    result = cli("advise", "--json", path, *options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def by_kind(answer):
    return {cure["kind"]: cure for cure in reversed(answer["cures"])}


def apply(job, cures, *arguments, options=()):
    """Runs the job with these cures, and returns its peak."""
    given = dict((*word.split("="), "1")[:2] for word in arguments[1:])
    for cure in cures:
        match cure["kind"]:
            case "checkpoint" if arguments[0] == "flat":
                given["segments"] = cure["message"].split(" segments")[0].split()[-1]
            case "checkpoint" | "shard":
                given[cure["kind"]] = json.dumps(cure["layers"])
            case "smaller_batch" if "inference" in cure["message"]:
                given["evaluate"] = cure["batch_size"]
            case "smaller_batch":
                given["accumulate"] = int(given["batch"]) // cure["batch_size"]
                given["batch"] = cure["batch_size"]
            case "chunk_loss":
                given["chunk_loss"] = 8
            case "allocator":
                given["allocator"] = cure["setting"]
            case kind:
                given[kind] = 1
        if cure["ranks"]:
            options = [*options, "--world-size", cure["ranks"]]
    return run(job, arguments[0], *(f"{a}={b}" for a, b in given.items()), options=options)


def assert_predicted(job, cure, *arguments):
    peak = apply(job, [cure], *arguments)
    least, likely, most = (cure[f"{it}peak_requested_bytes"] for it in ("min_", "", "max_"))
    print(cure["kind"], *(f"{it / peak - 1:+.2%}" for it in (likely, least, most)), *arguments)
    if " to between " in cure["message"]:
        assert least <= peak <= most, cure
    if cure["kind"] not in ROUGH or " to between " not in cure["message"]:
        assert likely == pytest.approx(peak, rel=0.03), cure
    # What is in use is not offered again.
    if cure["kind"] != "smaller_batch":
        assert cure["kind"] not in by_kind(advise(job.out))


@models("llama", "cnn")
@pytest.mark.slow
def test_the_cures_for_activations(job, model):
    arguments = (model, f"batch={BATCHES[model][0]}")
    peak = run(job, *arguments)
    answer = advise(job.out)
    assert answer["peak_requested_bytes"] == peak
    assert answer["plan"] is None
    savings = [cure["saved_bytes"] for cure in answer["cures"]]
    assert savings == sorted(savings, reverse=True)
    cures = by_kind(answer)
    assert ("chunk_loss" in cures) == ("llama" in model)
    assert not {"release", "no_grad"} & cures.keys()
    for kind in ["checkpoint", "smaller_batch", "autocast", *["chunk_loss"] * ("llama" in model)]:
        assert cures[kind]["saved_bytes"] == peak - cures[kind]["peak_requested_bytes"]
        assert_predicted(job, cures[kind], *arguments)


@models("vit")
@pytest.mark.slow
def test_the_cures_for_the_models_state(job, model):
    arguments = (
        model,
        f"batch={BATCHES[model][1]}",
        "length=256",
        f"side={224 if 'vit' in model else 64}",
    )
    run(job, *arguments)
    cures = by_kind(advise(job.out))
    assert ("smaller_batch" not in cures) or BATCHES[model][1] > 1
    assert cures["fused_optimizer"]["site"]["line"] == job.line("torch.optim.AdamW(")
    for kind in ("fused_optimizer", "optimizer_8bit", "shard"):
        assert_predicted(job, cures[kind], *arguments)


@models("cnn")
def test_the_cures_for_what_is_held_too_long(job, model):
    batch = BATCHES[model][0]
    for kind, mistake in [("release", "keeps=gradients"), ("no_grad", f"evaluate={batch}")]:
        arguments = (model, f"batch={batch // 4}", mistake)
        run(job, *arguments)
        assert_predicted(job, by_kind(advise(job.out))[kind], *arguments)


@pytest.mark.parametrize(
    ("kind", "words", "arguments"),
    [
        ("release", "`logits` keeps it", "llama batch=4 keeps=outputs"),
        ("release", "set_to_none=True", "vit batch=16 keeps=zeros"),
        ("release", "second copy of the weights", "vit batch=16 resume"),
        ("fused_optimizer", "foreach=False", "vit batch=1 rmsprop"),
        ("checkpoint", "checkpoint_sequential", "flat batch=16"),
        ("checkpoint", "all 8 DecoderLayer", "llama batch=4 autocast accumulate=2"),
        ("smaller_batch", "inference from 256 to 128", "vit batch=2 evaluate=256 no_grad"),
        ("smaller_batch", "from 16 to 8", "vit batch=16 keeps=gradients"),
        ("fused_attention", "stores the scores", "llama batch=1 length=2048 explicit"),
        ("optimizer_8bit", "AdamW8bit", "llama batch=1 dtype=bfloat16"),
    ],
)
def test_other_forms_of_a_cure(job, kind, words, arguments):
    run(job, *arguments.split())
    cure = by_kind(advise(job.out))[kind]
    assert words in cure["message"]
    assert_predicted(job, cure, *arguments.split())


@models("vit")
def test_a_job_that_does_not_fit_does_with_the_plan(job, model):
    arguments = (model, f"batch={BATCHES[model][0]}")
    whole = run(job, *arguments)
    small = ["--capacity", whole * 6 // 10, "--overhead", 0]
    run(job, *arguments, options=small, code=1)
    answer = advise(job.out)
    # The capture holds the run with no limit, so the advice is about the whole job.
    assert (answer["peak_requested_bytes"], answer["is_lower_bound"]) == (whole, False)
    assert job.gpu()["best_cure"]["message"] in [cure["message"] for cure in answer["cures"]]
    text = cli("report", job.out).stdout
    assert "\nBest:" in text
    plan = answer["plan"]
    assert plan["fits"]
    assert plan["needed_bytes"] <= plan["capacity_bytes"] == small[1]
    assert not {"shard", "autocast", "optimizer_8bit"} & by_kind(plan).keys()
    peak = apply(job, plan["cures"], *arguments, options=small)
    print(model, list(by_kind(plan)), f"{plan['peak_requested_bytes'] / peak - 1:+.2%}")
    assert plan["peak_requested_bytes"] == pytest.approx(peak, rel=0.03)


def test_a_capacity_gets_the_fewest_checkpoints_and_then_the_dearer_cures(job):
    arguments = ("vit", "batch=64")
    run(job, *arguments, options=["--overhead", 0])
    trace = memgauge.load(job.out)
    assert trace.advise("80GiB").plan.cures == ()
    cure = by_kind(advise(job.out, "--capacity=4GiB"))["checkpoint"]
    assert 0 < len(cure["layers"]) < 8
    assert cure["peak_requested_bytes"] < 4 * GiB
    # One layer fewer would not leave the 3% that a plan keeps to spare.
    per_layer = cure["saved_bytes"] / len(cure["layers"])
    assert cure["peak_requested_bytes"] + 2 * per_layer > 4 * GiB * 0.97

    kinds = lambda capacity: {cure.kind for cure in trace.advise(capacity).plan.cures}  # noqa: E731
    assert "optimizer_8bit" in kinds("800MiB")
    hopeless = trace.advise("100MiB")
    assert (hopeless.plan.fits, hopeless.plan.cures) == (False, ())
    assert "No combination of these cures fits in 100 MiB" in repr(hopeless)
    assert_predicted(job, cure, *arguments)


@pytest.mark.skipif(not EVERY_MODEL, reason="each rank starts a process")
def test_a_job_with_ddp_is_sharded_over_its_own_ranks(job):
    arguments = ("llama", "batch=1", "length=256", "fused_optimizer")
    run(job, *arguments, "ddp", options=["--world-size", 4])
    cures = by_kind(advise(job.out))
    peak = apply(job, [cures["bucket_view"]], *arguments, "ddp", options=["--world-size", 4])
    assert cures["bucket_view"]["peak_requested_bytes"] == pytest.approx(peak, rel=0.03)
    cure = cures["shard"]
    assert cure["ranks"] == 4
    assert cure["site"]["line"] == job.line("DistributedDataParallel(")
    assert_predicted(job, cure, *arguments)


GROWS = """
    layers = [torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.GELU()) for _ in range(8)]
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for rows in map(int, sys.argv[1:]):
        model(torch.empty(rows, 1024, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def test_a_recording_that_ends_at_its_failure_is_extrapolated_or_called_a_lower_bound(job):
    job.write(GROWS).dry_run(arguments=[4096, 4096, 65536])
    whole = advise(job.out)
    # With one run only, the capture is like that of a real GPU.
    small = ["--once", "--capacity=2GiB", "--overhead=0"]
    job.dry_run(*small, arguments=[4096, 4096, 65536], code=1)
    answer = advise(job.out)
    assert (answer["is_lower_bound"], answer["plan"]["fits"]) == (False, True)
    assert answer["peak_requested_bytes"] == pytest.approx(whole["peak_requested_bytes"], rel=0.05)
    peaks = [by_kind(it)["checkpoint"]["peak_requested_bytes"] for it in (answer, whole)]
    assert peaks[0] == pytest.approx(peaks[1], rel=0.05)

    job.dry_run(*small, arguments=[65536], code=1)
    answer = advise(job.out)
    assert (answer["is_lower_bound"], answer["plan"]["fits"]) == (True, None)
    assert "as far as it is known" in by_kind(answer)["smaller_batch"]["message"]
    assert "may be much higher" in answer["notes"][0]


def test_a_snapshot_gets_the_cures_that_its_facts_allow(job):
    run(job, "llama", "batch=4")
    from_capture = by_kind(advise(job.out))
    assert cli("export", job.out, "--format=pickle", "-o", job.folder / "a.pickle").returncode == 0
    answer = advise(job.folder / "a.pickle")
    assert "A snapshot has no shapes" in answer["notes"][0]
    cures = by_kind(answer)
    assert cures.keys() >= {"checkpoint", "smaller_batch", "chunk_loss", "optimizer_8bit", "shard"}
    assert "autocast" not in cures
    for kind, cure in cures.items():
        exact = from_capture[kind]["peak_requested_bytes"]
        print(kind, [cure[f"{it}peak_requested_bytes"] / exact for it in ("min_", "", "max_")])
        assert (
            cure["min_peak_requested_bytes"] * 0.97
            <= exact
            <= cure["max_peak_requested_bytes"] * 1.03
        )


def test_kept_tensors_and_fragmentation_have_their_cures(job):
    source = """
        model, kept = torch.nn.Linear(1024, 1024).cuda(), []
        for rows in range(8192, 16384, 1024):
            with torch.no_grad():
                output = model(torch.empty(rows, 1024, device="cuda"))
            kept.append(output.cpu() if sys.argv[1:] else output)
            del output
    """
    job.write(source).dry_run()
    cures = by_kind(advise(job.out))
    assert cures["release"]["site"]["line"] == job.line("kept.append")
    job.dry_run(arguments=["cured"])
    assert cures["release"]["peak_requested_bytes"] == pytest.approx(
        job.gpu()["peak_requested_bytes"], rel=0.03
    )

    cure, before = by_kind(advise(job.out))["allocator"], job.gpu()["peak_reserved_bytes"]
    assert cure["saved_bytes"] > 100 * MiB
    job.dry_run(arguments=["cured"], env={"PYTORCH_ALLOC_CONF": cure["setting"]})
    assert job.gpu()["peak_reserved_bytes"] == pytest.approx(before - cure["saved_bytes"], rel=0.03)


def test_a_batch_that_may_be_the_second_dimension_gets_no_size(job):
    source = """
        model = torch.nn.TransformerEncoderLayer(512, 8).cuda()
        for _ in range(2):
            model(torch.empty(256, int(sys.argv[1]), 512, device="cuda")).sum().backward()
    """
    job.write(source).dry_run(arguments=[24])
    cure = by_kind(advise(job.out))["smaller_batch"]
    assert (cure["batch_size"], cure["message"][:21]) == (None, "Divide the batch by 2")
    job.dry_run(arguments=[1])
    assert "smaller_batch" not in by_kind(advise(job.out))


def test_no_cure_is_offered_for_memory_that_no_model_uses(job):
    job.write("kept = spike(64)").run()
    assert advise(job.out)["cures"] == []
    assert "No single cure" in cli("advise", job.out).stdout
    result = cli("advise", job.out, "--capacity=24")
    assert (result.returncode, "needs a unit" in result.stderr) == (2, True)


def test_the_viewer_lists_the_plan_and_each_cure(job, page):
    job.write(GROWS).dry_run("--capacity=2GiB", "--overhead=0", arguments=[65536], code=1)
    answer = advise(job.out)
    with serving(job.out) as server:
        page.goto(server.url)
        expect(page.locator("#causes li").first).to_contain_text("activations", timeout=30_000)
        page.get_by_text("Each cure by itself").click()
        for name, cures in [("plan", answer["plan"]["cures"]), ("single", answer["cures"])]:
            messages = [re.compile(re.escape(cure["message"].replace("`", ""))) for cure in cures]
            assert messages
            expect(page.locator(f"#cures .{name} li")).to_have_text(messages, timeout=30_000)

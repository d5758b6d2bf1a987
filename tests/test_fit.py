"""`memgauge fit` and `memgauge.fit`."""

import json
import os
import signal
import subprocess

import memgauge
import pytest
from support import MEMGAUGE, PRELUDE, ROOT, MiB, cli, environment, eventually, report, warm_python

EVERY_VALUE = os.environ.get("MEMGAUGE_ALL_CURES")

# It takes 20 MiB for each unit of its batch, divided among its ranks, or twice that if it is wide.
SIMPLE = """
    batch, ranks = int(sys.argv[1]), int(os.environ.get("WORLD_SIZE", 1))
    if batch == 13:
        raise ValueError("thirteen is unlucky")
    kept = spike(20 * batch * (2 if "wide" in sys.argv else 1) // ranks, "cuda")
    update()
"""
SMALL = ["--capacity=1010MiB", "--overhead=0"]


def fit(job, *options, arguments=(), code=0):
    command = [MEMGAUGE, "fit", *options, "--", *warm_python(True), "job.py", *arguments]
    return job.check(code, command)


# Each has a boundary well inside the range. `make test-cures` tries every value on all of them.
MODELS = [("cnn", 7000), ("llama length=128", 9000), ("vit", 14000)]


@pytest.mark.parametrize(("model", "capacity"), MODELS if EVERY_VALUE else MODELS[:1])
@pytest.mark.slow
def test_a_few_runs_find_the_batch_that_trying_every_value_finds(job, model, capacity):
    job.write((ROOT / "tests/jobs/curable.py").read_text(), PRELUDE)
    options = [
        "--gpu=h100",
        f"--capacity={capacity}MiB",
        "--margin=0",
        "--vary=batch=1..256",
        "--json",
    ]
    answer = json.loads(fit(job, *options, arguments=[*model.split(), "batch={batch}"]).stdout)
    (result,) = answer["results"]
    print(
        model, [(it["values"]["batch"], it["fits"]) for it in result["trials"]], result["retries"]
    )
    assert answer["runs"] == len(result["trials"]) <= 6
    best, smooth = result["values"]["batch"], result["values_without_retries"]["batch"]
    assert job.gpu()["peak_reserved_bytes"] == result["peak_reserved_bytes"]
    assert {"values": {"batch": best + 1}, "fits": False} in [
        {key: it[key] for key in ("values", "fits")} for it in result["trials"]
    ]

    def outcome(batch):
        words = ["dry-run", "--once", "--gpu=h100", options[1], f"--out=out{batch}", "--"]
        words += [*warm_python(True), "job.py", *model.split(), f"batch={batch}"]
        if cli(*words, cwd=job.folder).returncode:
            return "fails"
        (device,) = (it for it in report(job.folder / f"out{batch}")["devices"] if it["simulated"])
        replay = memgauge.load(job.folder / f"out{batch}").tune("").candidates[0]
        return "retries" if replay.retries or device["ooms"] else "fits"

    values = range(1, 257) if EVERY_VALUE else [best, best + 2]
    outcomes = {batch: outcome(batch) for batch in values}
    print(model, "".join(it[:2] + " " for it in outcomes.values()))
    assert max(batch for batch, it in outcomes.items() if it != "fails") == best
    if EVERY_VALUE:
        assert max(batch for batch, it in outcomes.items() if it == "fits") == smooth


@pytest.mark.slow
def test_each_gpu_and_each_listed_value_gets_a_result_and_a_capture(job):
    options = [
        "--gpu=h100,t4",
        *SMALL,
        "--margin=0",
        "--vary=batch=1..256",
        "--vary=form=narrow,wide",
        "--json",
    ]
    answer = json.loads(fit(job.write(SIMPLE), *options, arguments=["{batch}", "{form}"]).stdout)
    results = answer["results"]
    assert [(it["gpu"], it["values"]) for it in results] == [
        (gpu, {"batch": batch, "form": form})
        for gpu in ("h100", "t4")
        for batch, form in [(50, "narrow"), (25, "wide")]
    ]
    for result in results:
        assert (result["peak_reserved_bytes"], result["spare_bytes"]) == (1000 * MiB, 10 * MiB)
        (device,) = (
            it for it in report(job.folder / result["capture"])["devices"] if it["simulated"]
        )
        assert result["gpu"].upper() in device["name"]


def test_the_usual_margin_is_kept_free_and_the_text_ends_with_the_command(job):
    job.write(SIMPLE).out.mkdir()
    (mine := job.out / "notes.txt").write_text("mine")
    result = fit(
        job, "--gpu=h100", *SMALL, "--vary=batch=1..256", arguments=["{batch}", '{"a b":{batch}}']
    )
    assert result.stdout.startswith(
        "batch=49 fits on h100, with 980 MiB reserved and 30.0 MiB to spare."
    )
    assert result.stdout.endswith("""job.py 49 '{"a b":49}'\n""")
    assert "memgauge: h100, batch=50: does not fit" in result.stderr
    assert mine.read_text() == "mine"
    assert len(job.captures()) == 2


def test_another_failure_is_an_error_and_no_verdict(job):
    result = fit(
        job.write(SIMPLE), "--gpu=h100", "--vary=batch=1..13", arguments=["{batch}"], code=2
    )
    assert "With batch=13, the job did not reach its end" in result.stdout
    assert "ValueError: thirteen is unlucky" in result.stdout
    assert "fits" not in result.stdout


def test_if_nothing_fits_the_smallest_value_gets_advice(job):
    job.write((ROOT / "tests/jobs/curable.py").read_text(), PRELUDE)
    options = ["--gpu=h100", "--capacity=1100MiB", "--overhead=0", "--vary=batch=1..256"]
    text = fit(job, *options, arguments=["vit", "batch={batch}"], code=1).stdout
    assert text.startswith("Nothing fits on h100, not even batch=1.")
    assert "1. Pass `fused=True` to AdamW" in text


def test_python_finds_the_fewest_ranks(job):
    script = job.write(SIMPLE).script
    search = memgauge.fit(
        script,
        120,
        gpu=["h100"],
        vary={"ranks": range(2, 4)},
        world_size="{ranks}",
        capacity="1GiB",
        overhead=0,
    )
    (result,) = search.results
    assert (result.fits, result.values, result.capture) == (True, {"ranks": 3}, None)
    assert result.command == f"torchrun --nproc-per-node 3 {script} 120"
    with pytest.raises(memgauge.DryRunError, match="nothing uses batch"):
        memgauge.fit(script, 1, gpu="h100", vary={"batch": [1, 2]})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--vary=a=1..4 --vary=b=1..4", "only one --vary can be a range"),
        ("--vary=a=1..4 --vary=a=1,2", "--vary has a twice"),
        ("--vary=a=4..1", "must start with its smaller number"),
        ("--vary=a=1..4 --margin=100GiB", "leave nothing of"),
        ("--vary=a=1..4 --margin=150%", "under 100%"),
        (
            "--vary=a=0..4 --world-size={a}",
            "--world-size must be a whole number, 1 or more, and not 0",
        ),
        ("--vary=a=1..4 --gpu=h10000", "h10000"),
    ],
)
def test_a_bad_option_is_refused_before_any_run(options, words, tmp_path):
    result = cli("fit", "--gpu=h100", *options.split(), "job.py", "{a}", "{b}", cwd=tmp_path)
    assert (result.returncode, "running" in result.stderr) == (2, False)
    assert words in result.stderr


def test_a_signal_ends_the_runs_and_leaves_no_files(job):
    job.write("import time; time.sleep(600)", prelude="")
    (temporary := job.folder / "tmp").mkdir()
    command = [MEMGAUGE, "fit", "--gpu=h100", "--vary=a=1..9", "job.py", "{a}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command, cwd=job.folder, env=environment(TMPDIR=str(temporary)), **pipes
    ) as process:
        assert eventually(lambda: any(temporary.glob("*/lib/libcuda.so")))
        process.send_signal(signal.SIGTERM)
        output, _ = process.communicate(timeout=60)
    assert (process.returncode, "interrupted" in output) == (130, True)
    assert not any(temporary.glob("*/*.memgauge"))

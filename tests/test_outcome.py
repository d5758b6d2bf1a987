"""How a job ended: in the report's first lines, in `check`, and in the exit code."""

import gzip
import json
import pickle
import shlex
import signal
import sys

import pytest
from support import MEMGAUGE, Job, cli, eventually, kinds, report, warm_python


def check(path):
    result = cli("check", path, "--max-peak", "70GiB", "--json")
    return result.returncode, json.loads(result.stdout)["passed"]


def words(text):
    return " ".join(text.split())


@pytest.mark.parametrize(
    ("ending", "code", "outcome", "said"),
    [
        ("pass", 0, "finished", "The job finished after 1 step."),
        ("os._exit(0)", 0, "finished", "The job finished after 1 step."),
        ("sys.exit('no data')", 1, "failed", "The job failed: it exited with code 1 after step 1."),
        ("os._exit(7)", 7, "failed", "it exited with code 7"),
        ("1 / 0", 1, "failed", "it raised an exception"),
        ("os.kill(os.getpid(), 15)", -signal.SIGTERM, "killed", "it was ended by SIGTERM"),
    ],
)
def test_the_outcome_is_in_the_first_lines_and_decides_the_check(job, ending, code, outcome, said):
    # Only its parent learns the status of a process that skips Python's exit.
    job.cold = ending.startswith("os.")
    source = f"import memgauge\nspike(1), memgauge.Session('memgauge-out').start().step()\n{ending}"
    result = job.write(source).run(code=code)
    assert said in "".join(result.stdout.splitlines()[:3])
    assert job.report()["outcome"] == outcome
    assert check(job.out) == ((0, True) if outcome == "finished" else (1, False))


@pytest.mark.cold
@pytest.mark.parametrize(
    "source",
    [
        "with memgauge.Session('memgauge-out'): spike(1), sys.exit(3)",
        "memgauge.Session('memgauge-out').start(), spike(1), sys.exit(3)",
    ],
)
def test_a_session_knows_the_exit_code_with_no_supervisor(job, source):
    job.write(f"import memgauge\n{source}").python(code=3)
    assert "exited with code 3" in job.report()["outcome_message"]


def test_a_dry_run_that_catches_an_error_and_exits_gets_no_verdict(job):
    job.write("""
        model = torch.nn.Linear(64, 64).cuda()
        try:
            open("data.csv")
        except OSError:
            sys.exit(1)
    """)
    assert "fits" not in job.dry_run(code=1).stdout
    assert (job.gpu()["fit"]["fits"], check(job.out)) == (None, (1, False))


def test_a_dry_run_says_if_it_saw_no_forward_pass(job):
    job.write("""
        model = torch.nn.Linear(64, 64).cuda()
        if sys.argv[1:]:
            model(torch.ones(64, device="cuda"))
    """)
    assert job.dry_run().stdout.strip().startswith("No forward pass was seen")
    assert job.dry_run(arguments=["forward"]).stdout.strip().startswith("It fits")


def run_two_ranks(job, joiner, code):
    ranks = (
        f"RANK={rank} WORLD_SIZE=2 {shlex.join(map(str, warm_python(False)))} job.py"
        for rank in (0, 1)
    )
    return job.check(code, [MEMGAUGE, "run", "--steps=3", "--", "sh", "-c", joiner.join(ranks)])


@pytest.mark.parametrize(
    ("death", "code", "said"),
    [
        ("spike(1), 1 / 0", 1, "rank 1 raised an exception"),
        ("spike(1), os.kill(os.getpid(), 9)", 137, "rank 1 ended abruptly"),
        ("sys.exit(4)", 4, "Rank 1 of the job's 2 has no capture here"),
    ],
)
def test_a_step_limit_does_not_hide_a_rank_that_died(job, death, code, said):
    job.write(f"""
        if os.environ["RANK"] == "1":
            {death}
        while True:
            update()
    """)
    assert said in words(run_two_ranks(job, " && ", code).stdout)
    assert check(job.out) == (1, False)


def test_a_file_that_is_named_by_itself_does_not_miss_the_other_ranks(job):
    run_two_ranks(job.write("while True: update()"), "; ", 0)
    assert job.report()["outcome"] == "stopped"
    first, second = job.captures()
    second.unlink()
    assert "MEMGAUGE_RUN_*" in job.report()["outcome_message"]
    assert "no capture" not in report(first)["outcome_message"]


def test_a_running_job_is_not_completed_and_a_copy_made_then_is_not_killed(job):
    process = job.write("spike(1); print(flush=True); sys.stdin.read()").start()
    process.stdout.readline()
    assert (job.report()["outcome"], check(job.out)) == ("running", (2, None))
    (capture,) = job.captures()
    packed = job.folder / "packed.memgauge.gz"
    packed.write_bytes(gzip.compress(capture.read_bytes()))
    capture.unlink()
    assert eventually(lambda: report(packed)["outcome"] != "running")
    process.communicate("")
    found = report(packed)
    assert (process.returncode, found["outcome"], kinds(found)) == (0, "unknown", ["truncated"])


def test_a_stray_pickle_is_ignored_and_a_broken_snapshot_leaves_the_check_undecided(job):
    job.write("update()").run()
    (job.out / "vocab.pkl").write_bytes(pickle.dumps({"the": 0, "unknown": {1, 2}}))
    (job.out / "tokenizer.pickle").write_bytes(pickle.dumps(Job(job.folder)))
    assert check(job.out) == (0, True)
    (job.out / "rank1.pickle").write_bytes(pickle.dumps({"segments": []})[:-4])
    assert check(job.out) == (2, None)
    assert "Passed" not in cli("check", job.out).stdout


def test_deepspeeds_launcher_passes_our_variables_to_other_machines(job):
    runner = job.folder / "site/deepspeed/launcher/runner.py"
    runner.parent.mkdir(parents=True)
    runner.write_text("EXPORT_ENVS = ['NCCL', 'PYTHON']")
    launcher = job.folder / "deepspeed"
    launcher.write_text("from deepspeed.launcher import runner; print(runner.EXPORT_ENVS)")
    command = [MEMGAUGE, "run", "--", sys.executable, launcher]
    result = job.check(0, command, env={"PYTHONPATH": str(job.folder / "site")})
    assert result.stdout == "['NCCL', 'PYTHON', 'MEMGAUGE_RUN_']\n"

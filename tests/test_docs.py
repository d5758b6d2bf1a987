"""The manual's commands and code run, and its links lead somewhere."""

import collections
import functools
import re
import shlex
import shutil
import signal
import types

import memgauge
import pytest
import torch
from manual import PAGES, assert_shows, blocks, saved_as, transcripts
from snapshots import save, training
from support import BIN, ROOT, cli, environment, execute
from training import trainer_of
from viewing import serving

TUTORIAL = ROOT / "docs/tutorial.md"

TRAIN = """
import torch
model = torch.nn.Linear(256, 256, device="cuda" if torch.cuda.is_available() else "cpu")
optimizer = torch.optim.Adam(model.parameters())
for _ in range(25):
    model(model.weight).sum().backward()
    optimizer.step()
"""


def commands():
    """Each once. Those of `make` and `pip` are the tests' own set-up, or take minutes."""
    lines = [line for block in blocks("sh") for line in block.splitlines()]
    words = [shlex.split(it, comments=True) for it in lines if it.startswith("memgauge ")]
    return list(dict.fromkeys(map(tuple, words)))


@pytest.mark.slow
def test_every_command_runs(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    save(tmp_path / "dump.pickle", training())
    (tmp_path / "job.log").write_text("CUDA out of memory. Tried to allocate 2.00 GiB.")
    assert cli("dry-run", "--gpu=h100", "--out=runs/mem", "train.py", cwd=tmp_path).returncode == 0
    (tmp_path / "torchrun").write_text(
        f"#!/bin/sh\nshift 2; exec {BIN}/torchrun --nproc-per-node=1 --rdzv-backend=c10d"
        ' --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 "$@"\n'
    )
    (tmp_path / "torchrun").chmod(0o755)
    env, seen = {"PATH": f"{tmp_path}:{BIN}:{environment()['PATH']}"}, collections.Counter()
    for words in commands():
        seen[words[1]] += 1
        if words[1] == "view":
            with serving(tmp_path / words[2]) as server:
                assert server.ask("run")["devices"]
        elif words[1] == "fit":
            # Its search has tests of its own, so one value is enough.
            result = execute([it.replace("..256", "..1") for it in words], env, cwd=tmp_path)
            assert result.returncode == 0, result.stderr
        else:
            result = execute(words, env, cwd=tmp_path)
            assert result.returncode == 0, (words, result.stderr)
    assert {
        "run",
        "advise",
        "fit",
        "dry-run",
        "report",
        "peak",
        "leaks",
        "check",
        "view",
        "export",
    } <= seen.keys()


def test_the_tutorial_gives_the_output_that_it_shows(tmp_path):
    script, (patch,) = saved_as("train.py"), blocks("diff", [TUTORIAL])
    before, after = (re.sub(r"(?m)^.", "", it) for it in (re.sub(r"(?m)^\+.*\n", "", patch), patch))
    assert len(transcripts([TUTORIAL])) == 5
    for command, shown in transcripts([TUTORIAL]):
        script = script.replace(before, after) if "--out after" in command else script
        if "dry-run" in command:
            (tmp_path / "train.py").write_text(script)
        assert_shows(shown, cli(*shlex.split(command)[1:], cwd=tmp_path).stdout)


def test_the_other_pages_show_real_output(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    run = functools.cache(lambda command: cli(*shlex.split(command)[1:], cwd=tmp_path).stdout)
    for command, shown in transcripts([page for page in PAGES if page != TUTORIAL]):
        # That example has a test of its own, which compares its output too.
        if "llama3_8b.py" not in command:
            assert_shows(shown, run(command))
    assert run.cache_info().currsize >= 4


def test_the_batch_script_records_a_job(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    stand_ins = {"srun": 'exec "$@"', "scontrol": "echo 127.0.0.1"}
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"SLURM_JOB_ID": "7", "SLURM_NNODES": "1", "SLURM_GPUS_ON_NODE": "1"}
    env.update(PATH=f"{tmp_path}:{BIN}:{environment()['PATH']}", PET_LOCAL_ADDR="127.0.0.1")
    result = execute(
        ["bash", "-c", saved_as("train.sbatch").replace(":29500", ":0")], env, cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    assert [it.steps for it in memgauge.load(tmp_path / "runs/7").devices] == [25]


def test_the_api_page_has_every_public_name():
    listed = set(re.findall(r"(?m)^::: (\S+)", (ROOT / "docs/python-api.md").read_text()))
    surface = re.findall(r"(?m)^memgauge\.[\w.]+", (ROOT / "tests/surface.txt").read_text())
    missing = [it for it in surface if not {it, it.rpartition(".")[0]} & listed]
    assert missing == ["memgauge.__version__", "memgauge.compat.mindspeed.memory_profiler"]


def test_all_python_runs(tmp_path, monkeypatch):
    model = torch.nn.Linear(8, 8)
    optimizer, logged = torch.optim.SGD(model.parameters(), 0.1), []
    names = {
        "memgauge": memgauge,
        "signal": signal,
        "loader": [torch.ones(8)] * 13,
        "train_step": lambda batch: (model(batch).sum().backward(), optimizer.step()),
        "logger": types.SimpleNamespace(log=logged.append),
        "Trainer": lambda _, callbacks: trainer_of(
            "cpu", tmp_path, callbacks, lambda: None
        ).train(),
    }
    assert len(blocks("python")) >= 6
    for place, block in enumerate(blocks("python")):
        (tmp_path / str(place)).mkdir()
        monkeypatch.chdir(tmp_path / str(place))
        (tmp_path / str(place) / "train.py").write_text(TRAIN)
        # One that only reads gets the run of the README's.
        if "Session(" not in block:
            shutil.copytree(tmp_path / "0/runs", "runs")
        exec(block, dict(names))
    assert len(logged) == 13


@pytest.mark.parametrize("page", PAGES, ids=lambda it: it.name)
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in titles]

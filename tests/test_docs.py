"""The manual's commands and code run, and its links lead somewhere."""

import collections
import re
import shlex
import shutil
import signal
import types

import memgauge
import pytest
import torch
from snapshots import save, training
from support import BIN, ROOT, cli, environment, execute
from training import trainer_of
from viewing import serving

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

TRAIN = """
import torch
model = torch.nn.Linear(256, 256, device="cuda" if torch.cuda.is_available() else "cpu")
optimizer = torch.optim.Adam(model.parameters())
for _ in range(25):
    model(model.weight).sum().backward()
    optimizer.step()
"""


def blocks(language):
    pattern = rf"^```{language}\n(.*?)^```"
    return [it for page in PAGES for it in re.findall(pattern, page.read_text(), re.S | re.M)]


def commands():
    """Each once. Those of `make` and `pip` are the tests' own set-up, or take minutes."""
    lines = [line for block in blocks("sh") for line in block.splitlines()]
    lines += [it for page in PAGES for it in re.findall(r"^\$ (.*)", page.read_text(), re.M)]
    words = [shlex.split(it, comments=True) for it in lines if it.startswith("memgauge ")]
    return list(dict.fromkeys(map(tuple, words)))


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
        # The example has a test of its own.
        elif "examples/llama3_8b.py" not in words:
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
        "tune",
        "view",
        "export",
    } <= seen.keys()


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

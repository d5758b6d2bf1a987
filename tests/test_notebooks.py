"""Cells of a notebook, in a real Jupyter kernel."""

import json
import os
import re

import pytest
from jupyter_client.manager import start_new_kernel
from manual import blocks
from support import MiB, cli, inspect, report
from viewing import serving


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    env = {**os.environ, "IPYTHONDIR": str(folder / ".ipython")}
    manager, client = start_new_kernel(cwd=folder, env=env, startup_timeout=120)

    def run(cell):
        """Gives the cell's number, and what it showed by the type of the message."""
        shown = {}

        def note(message):
            shown[message["msg_type"]] = message["content"]

        reply = client.execute_interactive(cell, output_hook=note, timeout=120)
        return reply["content"]["execution_count"], shown

    run("import memgauge, torch\n%load_ext memgauge")
    yield folder, run
    client.stop_channels(), manager.shutdown_kernel(now=True)


def test_a_site_is_a_cell_with_its_code_and_other_lines_are_not_saved(notebook):
    folder, run = notebook
    number, _ = run("TOKEN = 'secret'\ndef make():\n    return torch.empty(5 << 20)")
    run("with memgauge.Session('run'):\n    kept = make()")
    line = rf"20.0 MiB .* In\[{number}\]:3 +return torch.empty\(5 << 20\)"
    assert re.search(line, cli("report", folder / "run").stdout)
    with serving(folder / "run") as server:
        assert f"In[{number}]" in server.ask("outline", device="cpu")["short_files"].values()
    assert "secret" not in json.dumps(inspect(folder / "run"))
    run("del kept")


def test_the_magic_records_its_cell_and_shows_the_report(notebook):
    folder, run = notebook
    number, shown = run("%%memgauge --out 'my run' trace\n\nx = torch.empty(3 << 20)\nx.numel()")
    assert shown["execute_result"]["data"]["text/plain"] == str(3 << 20)
    data = shown["display_data"]["data"]
    assert re.search(rf"In\[{number}\]:3 +x = torch.empty", data["text/plain"])
    assert f"In[{number}]:3" in data["text/html"]
    peak = report(folder / "my run")["devices"][0]["peak_requested_bytes"]
    _, shown = run("trace.devices[0].peak_requested_bytes")
    assert int(shown["execute_result"]["data"]["text/plain"]) == peak >= 12 * MiB


def test_a_cell_that_fails_gets_its_error_and_its_report(notebook):
    _, shown = notebook[1]("%%memgauge\ny = torch.empty(1 << 20)\n1 / 0")
    assert shown["error"]["ename"] == "ZeroDivisionError"
    assert "failed" in shown["display_data"]["data"]["text/plain"]


@pytest.mark.parametrize("line", ["--outt x", "1st", "--out 'open"])
def test_a_bad_option_runs_nothing(notebook, line):
    _, shown = notebook[1](f"%%memgauge {line}\nprint('ran')")
    assert "write %%memgauge [--out DIR] [VARIABLE]" in shown["stream"]["text"]


def test_the_cells_of_the_manual_run(notebook):
    results = [notebook[1](cell)[1] for cell in blocks("ipython")]
    assert not any("error" in shown for shown in results)
    assert "float32 [4096, 4096]" in results[-1]["execute_result"]["data"]["text/plain"]


def test_a_leak_is_kept_by_a_variable_of_the_notebook_and_earlier_cells_are_not_mentioned(notebook):
    loop = "for _ in range(12):\n    history.append(torch.empty(1 << 20)), optimizer.step()"
    notebook[1]("history, optimizer = [], torch.optim.SGD([torch.zeros(1, requires_grad=True)])")
    notebook[1]("%%memgauge\ntorch.ones(1)")
    text = " ".join(
        notebook[1](f"%%memgauge\n{loop}")[1]["display_data"]["data"]["text/plain"].split()
    )
    assert "`history`, a list in the notebook" in text
    assert "earlier run" not in text

"""What `memgauge view` answers, and whom."""

import json
import random
import socket
import stat
from pathlib import Path

import memgauge
import pytest
import torch
from snapshots import save, training
from support import MiB, cli, eventually, inspect, report
from training import spike
from viewing import serving


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(save(tmp_path_factory.mktemp("view") / "a.pickle", training())) as server:
        yield server


def test_it_listens_on_loopback_only_and_says_how_to_reach_it(server):
    port = server.address.port
    assert f"ssh -L {port}:127.0.0.1:{port} " in server.process.stdout.readline()
    rows = [it.split() for it in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    assert [it[1] for it in rows if it[1].endswith(f":{port:04X}") and it[3] == "0A"] == [
        f"0100007F:{port:04X}"
    ]


@pytest.mark.parametrize("target", ["/", "/main.js", "/_/run", "/x/", f"/{'0' * 32}/_/run", "//"])
def test_nothing_is_served_without_the_token(server, target):
    status, text, headers = server.request(target)
    assert status == 403
    assert server.address.path.strip("/") not in text + str(headers)


def test_other_hosts_origins_methods_and_bodies_are_refused(server):
    def status(target="_/run", **options):
        return server.request(target, **options)[0]

    own = server.address.netloc
    hosts = [own, "localhost:9000", "[::1]:1", "rebound.example", "127.0.0.1.example:80", ""]
    assert [status(headers={"Host": it}) for it in hosts] == [200] * 3 + [403] * 3
    origins = [f"http://{own}", "http://127.0.0.1:1", "null", f"https://{own}"]
    assert [status(headers={"Origin": it}) for it in origins] == [200] + [403] * 3
    assert {status(method=it) for it in ("POST", "PUT", "DELETE", "OPTIONS")} == {405}
    assert (status(body="x"), status("_/run?search=" + "x" * 5000)) == (413, 414)
    headers = server.request("")[2]
    assert (headers["Referrer-Policy"], headers["Access-Control-Allow-Origin"]) == (
        "no-referrer",
        None,
    )
    assert "default-src 'none'" in headers["Content-Security-Policy"]


def test_no_request_names_a_file_or_an_unbounded_amount(server):
    targets = [
        "../Cargo.toml",
        "..%2F..%2Fsrc%2Fmain.js",
        "types.d.ts",
        "_/window?file=9",
        "_/window?device=x",
    ]
    assert {server.request(it)[0] for it in targets} == {404}
    assert {
        server.request(f"_/window?device=cuda:0&{it}")[0] for it in ("file=a.pickle", "at=-1")
    } == {400}
    for edge in "NaN", "inf", "-inf", "1e308", "-5":
        window = server.ask("window", device="cuda:0", columns=10**9, to=edge, **{"from": edge})
        assert len(window["requested"]) == 4096
    assert server.ask("moment", device="cuda:0", at=2**64 - 1)["moment"] == 20
    assert server.ask("locate", device="cuda:0", first_step=2**64 - 1)["moment"] <= 20


def test_source_is_served_only_from_a_python_file_that_is_older_than_the_capture(job):
    def served():
        with serving(job.out) as server:
            at = server.ask("outline", device="cpu")["peak"]
            queries = ("run", "moment", "stacks", "flame", "window")
            return json.dumps([server.ask(it, device="cpu", at=at) for it in queries])

    job.write("torch.empty(1000 << 20, dtype=torch.uint8)").run()
    assert "1000 << 20" in served()
    (job.folder / "job.py").touch()
    answers = served()
    assert ("job.py" in answers, "1000 << 20" in answers) == (True, False)


def test_the_browser_gets_the_token_through_a_private_file(tmp_path):
    opener = tmp_path / "xdg-open"
    opener.write_text(f'#!/bin/sh\ncd {tmp_path}; echo "$1" > part; /bin/mv part asked\n')
    opener.chmod(0o755)
    env = {"PATH": str(tmp_path), "DISPLAY": ":9", "TMPDIR": str(tmp_path)}
    with serving(save(tmp_path / "a", training()), options=["--port=0"], env=env) as server:
        assert eventually((tmp_path / "asked").exists)
        file = Path((tmp_path / "asked").read_text().strip())
        assert (stat.S_IMODE(file.stat().st_mode), server.url in file.read_text()) == (0o600, True)
        assert server.address.path.strip("/") not in str(file)


def test_a_taken_port_and_a_bad_file_are_errors(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = cli("view", f"--port={taken.getsockname()[1]}", save(tmp_path / "a", training()))
    assert (result.returncode, "--port 0" in result.stderr) == (2, True)
    result = cli("view", "--port=0", tmp_path / "none.pickle")
    assert (result.returncode, result.stdout, "no such file" in result.stderr) == (2, "", True)


@pytest.mark.parametrize("name", ["failure", "snapshot.pickle"])
def test_each_column_is_the_highest_of_its_moments_at_any_zoom(runs, name):
    events, dice = inspect(runs / name)["devices"]["cuda:0"], random.Random(0)
    with serving(runs / name) as server:
        levels = [server.ask("moment", device="cuda:0")["requested_bytes"]]
        for action, _, size, *_ in events:
            levels.append(levels[-1] + size * {"Alloc": 1, "FreeCompleted": -1}.get(action, 0))
        for _ in range(40):
            columns = dice.choice([1, 7, 100])
            each = dice.randint(1, len(levels) // columns)
            start = dice.randint(0, len(levels) - each * columns)
            ends = {"from": start, "to": start + each * columns}
            stack = dice.choice(["kind", "site"])
            window = server.ask("window", device="cuda:0", columns=columns, stack=stack, **ends)
            assert window["requested"] == [
                max(levels[it : it + each]) for it in range(*ends.values(), each)
            ]
            assert list(map(sum, zip(*window["bands"], strict=True))) == window["requested"]
            if stack == "kind":
                assert not any(window["bands"][-1])
            by_time = server.ask("window", device="cuda:0", axis="time", columns=columns)
            assert max(by_time["requested"]) == max(levels)


def test_where_a_capped_capture_lost_its_events_each_steps_peak_still_shows(tmp_path):
    dice = random.Random(0)
    with memgauge.Session(tmp_path, max_size="1MB") as session:
        for step in range(1, 301):
            for _ in range(1000):
                torch.empty(dice.randrange(1, 1000))
            spike({50: 3000, 100: 2000}.get(step, 1), "cpu"), session.step()
    with serving(tmp_path) as server:
        for axis in "events", "time":
            window = server.ask("window", device="cpu", axis=axis, columns=900)
            lost = {
                it
                for it, at in zip(window["requested"], window["moments"], strict=True)
                if at is None
            }
            assert any(it == pytest.approx(2000 * MiB, rel=0.2) for it in lost)
            # The peak's own event is kept, though part of its step may not be.
            peak = report(tmp_path)["devices"][0]["peak_requested_bytes"]
            kept = zip(window["requested"], window["moments"], strict=True)
            assert max(it for it, at in kept if at is not None) == max(window["requested"]) == peak

"""Windows of steps, and snapshots on demand."""

import contextlib
import os
import signal

import memgauge
import pytest
from memgauge import Window
from support import MiB, eventually, report, warnings
from training import entries, run_out, spike, spikes_in, update


def written(folder):
    return {it.name: spikes_in(it) for it in (folder / "snapshots").glob("*")}


@pytest.mark.parametrize(("first", "last"), [(1, 1), (1, 2), (2, 2), (3, 4)])
@pytest.mark.parametrize(("updates", "marks"), [(0, True), (1, False), (3, True)])
def test_a_window_has_exactly_its_steps(device, tmp_path, first, last, updates, marks):
    with memgauge.Session(tmp_path, window=Window(first, last)) as session:
        for step in range(1, 7):
            spike(step, device)
            for _ in range(updates):
                update()
            if marks:
                spike(step, device)
                session.step()
    steps = [step for step in range(first, last + 1) for _ in range(1 + marks)]
    assert written(tmp_path) == {f"rank0-step{last}-end.pickle": steps}
    assert len(report(tmp_path)["files"]) == 1


def test_a_snapshot_has_stacks_and_what_was_live_before(device, tmp_path):
    with memgauge.Session(tmp_path, window=Window(2)) as session:
        early = spike(300, device)
        session.step()
        spike(200, device)
    (found,) = report(tmp_path / "snapshots")["devices"]
    inherited, own = found["holders"][:2]
    assert inherited["bytes"] >= early.nbytes
    assert (own["bytes"], own["site"]["function"]) == (200 * MiB, "spike")


def test_it_keeps_the_latest_events_and_the_state_before_them(device, tmp_path):
    with memgauge.Session(tmp_path, window=Window(max_events=20)):
        kept = spike(300, device)
        for size in range(1, 41):
            spike(size, device)
    (path,) = (tmp_path / "snapshots").iterdir()
    assert 4 <= len(spikes := spikes_in(path)) <= 10
    assert spikes == list(range(41 - len(spikes), 41))
    assert report(path)["devices"][0]["final_requested_bytes"] >= kept.nbytes


def test_an_exception_leaves_a_snapshot_and_passes(device, tmp_path):
    with pytest.raises(KeyError), memgauge.Session(tmp_path, window=Window(2, 9)) as session:  # noqa: PT012
        session.step(), spike(7, device)
        raise KeyError
    assert written(tmp_path) == {"rank0-step1-exception.pickle": [7]}


@pytest.mark.parametrize("stacks", ["python", "all"])
def test_a_fatal_oom_leaves_one_snapshot(device, tmp_path, stacks):
    with pytest.raises(RuntimeError), memgauge.Session(tmp_path, window=Window(), stacks=stacks):
        run_out(device)
    (path,) = (tmp_path / "snapshots").iterdir()
    assert [it["size"] for it in entries(path) if it["action"] == "oom"] == [1 << 56]


def test_a_job_that_catches_many_ooms_gets_few_snapshots(device, tmp_path):
    with memgauge.Session(tmp_path, window=Window(1, 30)) as session:
        for _ in range(40):
            with contextlib.suppress(RuntimeError):
                run_out(device)
            session.step()
    assert sorted(name.split("-")[-1] for name in written(tmp_path)) == [
        "end.pickle",
        *["oom.pickle"] * 3,
    ]


def test_a_call_dumps_the_window_or_else_the_capture_and_overwrites_nothing(device, tmp_path):
    with memgauge.Session(tmp_path, window=Window(2, 3)) as session:
        spike(1, device)
        paths = [session.dump()]
        session.step(), spike(2, device)
        paths += [session.dump(), session.dump()]
    assert [(path.name, spikes_in(path)) for path in paths] == [
        ("rank0-step0-call.pickle", [1]),
        ("rank0-step1-call.pickle", [2]),
        ("rank0-step1-call-2.pickle", [2]),
    ]


@pytest.mark.parametrize(("ranks", "count"), [([1], 0), ([0, 1], 2)])
def test_only_a_chosen_rank_writes_snapshots(tmp_path, ranks, count):
    with memgauge.Session(tmp_path, window=Window(ranks=ranks, signal=signal.SIGUSR1)) as session:
        spike(3, "cpu")
        os.kill(os.getpid(), signal.SIGUSR1)
        assert (session.dump() is not None) == (count > 0)
        assert eventually(lambda: len(list(tmp_path.glob("snapshots/*.pickle"))) == count)
    reasons = {name.removesuffix(".pickle").rsplit("-")[-1] for name in written(tmp_path)}
    assert reasons == ({"call", "signal", "end"} if count else set())


def test_a_signal_dumps_and_the_jobs_own_handler_still_runs(device, tmp_path):
    heard = []
    before = signal.signal(signal.SIGUSR2, lambda *_: heard.append(1))
    with memgauge.Session(tmp_path, window=Window(signal=signal.SIGUSR2)):
        spike(3, device)
        os.kill(os.getpid(), signal.SIGUSR2)
        path = tmp_path / "snapshots/rank0-step0-signal.pickle"
        eventually(path.exists)
    os.kill(os.getpid(), signal.SIGUSR2)
    signal.signal(signal.SIGUSR2, before)
    assert (spikes_in(path), heard) == ([3], [1, 1])


def test_a_signal_dumps_a_job_that_is_stuck_with_the_gil_and_is_then_given_back(job):
    result = job.write("""
        import ctypes, memgauge
        with memgauge.Session("out", window=memgauge.Window(signal=signal.SIGUSR1)):
            kept = spike(3)
            wait = "until [ -e out/snapshots/*signal* ]; do sleep 0.05; done"
            ctypes.PyDLL(None).system(f"kill -USR1 {os.getpid()}; {wait}".encode())
        print("done", flush=True)
        os.kill(os.getpid(), signal.SIGUSR1)
    """).python(code=-signal.SIGUSR1)
    assert result.stdout == "done\n"
    assert written(job.folder / "out")["rank0-step0-signal.pickle"] == [3]


def test_a_snapshot_that_cannot_be_written_is_one_warning(tmp_path, capfd):
    (tmp_path / "snapshots").touch()
    with memgauge.Session(tmp_path, window=Window(1, 2)) as session:
        assert [session.dump(), *(bool(session.step()) for _ in range(3))] == [None, *[True] * 3]
    (warning,) = capfd.readouterr().err.splitlines()
    assert f"cannot write a snapshot into {tmp_path}/snapshots" in warning


@pytest.mark.parametrize(
    ("arguments", "error", "name"),
    [
        ({"first": 0}, ValueError, "first"),
        ({"first": 3, "last": 2}, ValueError, "last"),
        ({"last": "2"}, TypeError, "last"),
        ({"ranks": 0}, TypeError, "ranks"),
        ({"ranks": [-1]}, ValueError, "ranks"),
        ({"ranks": []}, ValueError, "ranks"),
        ({"max_events": 0}, ValueError, "max_events"),
        ({"signal": signal.SIGTERM}, ValueError, "signal"),
    ],
)
def test_a_bad_argument_fails_at_once_by_name(arguments, error, name):
    with pytest.raises(error, match=f"^{name}"):
        Window(**arguments)


def test_dumps_and_captures_are_written_when_no_path_can_be_made(job):
    # NeMo does this to the class if a trainer is given a path.
    result = job.write("""
        import pathlib, memgauge
        from memgauge.compat import mindspeed
        pathlib.PosixPath.__init__ = lambda self, *_: setattr(self, "__io__", None)
        with memgauge.Session("session", window=memgauge.Window(1, 1)) as session:
            mindspeed._record("python")
            spike(3), update(), update()
            mindspeed._dump("dumps")
            assert session.dump().is_file()
    """).run()
    assert (warnings(result), job.report()["outcome"]) == ([], "finished")
    assert len(list(job.folder.rglob("*.pickle"))) == 3

"""Snapshots in every form that they come in."""

import collections
import gzip
import json
import pickle
import pickletools
import random

import pytest
import zstandard
from snapshots import BASE, block, event, frames, free, save, segment, training
from support import MiB, cli, inspect, kinds, report


def answer(path):
    """The report without the name of its file."""
    return {key: value for key, value in report(path).items() if key != "files"}


def trace_plot(snapshot):
    from torch.cuda._memory_viz import trace_plot

    return trace_plot(snapshot).encode()


FORMS = {
    **{f"protocol {n}": lambda it, n=n: pickle.dumps(it, n) for n in (2, 3, 4, 5)},
    "optimized": lambda it: pickletools.optimize(pickle.dumps(it)),
    "nothing shared": lambda it: pickle.dumps(json.loads(json.dumps(it))),
    "ordered dicts": lambda it: pickle.dumps(
        json.loads(json.dumps(it), object_pairs_hook=collections.OrderedDict), 2
    ),
    "json": lambda it: json.dumps(it).encode(),
    "json from Windows": lambda it: (
        json.dumps(it, indent=1, sort_keys=True).replace("\n", "\r\n").encode("utf-8-sig")
    ),
    "gzip": lambda it: gzip.compress(pickle.dumps(it), 1),
    "zstd": lambda it: zstandard.compress(pickle.dumps(it)),
    "gzipped json": lambda it: gzip.compress(json.dumps(it).encode(), 1),
    "html": trace_plot,
    "gzipped html": lambda it: gzip.compress(trace_plot(it), 1),
}


def test_the_figures_and_sites_are_those_worked_out_by_hand(tmp_path):
    found = report(save(tmp_path / "a.pickle", training()))
    (device,) = found["devices"]
    assert (device["steps"], device["events"], device["peak_step"]) == (3, 20, 1)
    assert (device["peak_requested_bytes"], device["peak_reserved_bytes"]) == (45 * MiB, 100 * MiB)
    assert device["final_requested_bytes"] == 10 * MiB
    holders = [(each["site"]["line"], each["bytes"] // MiB) for each in device["holders"]]
    assert holders == [(20, 30), (5, 10), (21, 5)]
    assert (found["schema"], found["findings"], found["notes"]) == (1, [], [])


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_report(tmp_path, form):
    snapshot = training(steps=700)
    (tmp_path / "dump").write_bytes(FORMS[form](snapshot))
    assert answer(tmp_path / "dump") == answer(save(tmp_path / "plain", snapshot))


def test_real_snapshots_give_the_expected_figures(corpus):
    expected = json.loads((corpus / "expected.json").read_text())
    assert sorted(expected) == sorted(path.name for path in corpus.glob("*.pickle"))
    keys = ("events", "peak_requested_bytes", "peak_reserved_bytes")
    for name, devices in expected.items():
        found = report(corpus / name)
        figures = {
            str(it["device_index"]): {key: it[key] for key in keys} for it in found["devices"]
        }
        assert figures == devices, name
        assert {it["device_type"] for it in found["devices"]} == {
            "npu" if "npu" in name else "cuda"
        }
        if name.startswith("empty-"):
            assert kinds(found) == [], name


@pytest.mark.parametrize("form", ["protocol 2", "protocol 5", "json", "html", "nothing shared"])
def test_real_snapshots_give_the_same_report_in_other_forms(tmp_path, corpus, form):
    for name in ("old-history-blocks", "empty-trimmed-u64-line", "npu-two-devices-stitched"):
        path = corpus / f"{name}.pickle"
        (tmp_path / "dump").write_bytes(FORMS[form](pickle.loads(path.read_bytes())))
        assert answer(tmp_path / "dump") == answer(path)


@pytest.mark.parametrize("seed", range(8))
def test_random_traces_are_read_as_python_reads_them(tmp_path, seed):
    rng = random.Random(seed)
    names = ["", "f", "N/A", "seven77", "eight888", "größe", "x" * 255, "y" * 3289]
    pool = [
        {
            "filename": f"{rng.choice(names)}.py",
            "name": rng.choice(names),
            "line": rng.randrange(70000),
        }
        for _ in range(300)
    ]
    stacks = [rng.choices(pool, k=rng.choice([0, 1, 2, 30, 1001])) for _ in range(20)]
    trace = []
    for _ in range(1500):
        stack = rng.choice(stacks)
        fields = {
            "action": "alloc",
            "addr": rng.getrandbits(rng.choice([7, 8, 16, 31, 32, 47, 56, 60, 64])),
            "size": rng.getrandbits(rng.choice([8, 15, 31, 40])),
            "stream": rng.choice([0, 1, 2**63]),
            "frames": rng.choice([stack, list(stack), tuple(stack)]),
            "pool_id": (rng.randrange(2), rng.randrange(300)),
            "note": "".join(rng.choice(names)),
        }
        trace.append(dict(rng.sample(list(fields.items()), len(fields))))
    trace += rng.choices(trace, k=seed % 2 * 10)

    read = inspect(
        save(tmp_path / "a", {"segments": [], "device_traces": [[], trace]}, seed % 4 + 2)
    )
    found = [(*it[1:4], read["stacks"][it[4]]) for it in read["devices"]["cuda:1"]]
    spelled = lambda it: [[each["filename"], each["name"], each["line"]] for each in it["frames"]]  # noqa: E731
    assert found == [(it["addr"], it["size"], it["stream"], spelled(it)) for it in trace]


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_fields_and_actions_of_a_later_release_are_skipped(tmp_path, protocol):
    snapshot = training()
    expected = answer(save(tmp_path / "a", snapshot))
    extra = {"a": 1.5, "b": b"\xff", "c": {1}, "d": [{"action": "alloc"}], "e": -(2**90), "f": None}
    for entry in (snapshot, snapshot["segments"][0], *snapshot["device_traces"][0]):
        entry.update(extra, g=bytearray(2), h=frozenset("x"), i=(1, 2, 3, 4), j=True)
    for place in (0, 7, 22):
        snapshot["device_traces"][0].insert(place, {"action": "defragment", "size": "large"})
    assert answer(save(tmp_path / "b", snapshot, protocol)) == expected


def test_a_wrapped_ring_buffer_gives_the_peak_of_what_is_left_and_a_finding(tmp_path):
    snapshot = training(steps=2)
    trace = snapshot["device_traces"][0]
    trace[2]["size"] = trace[4]["size"] = trace[5]["size"] = 70 * MiB
    assert report(save(tmp_path / "a", snapshot))["devices"][0]["peak_requested_bytes"] == 85 * MiB
    del trace[:7]
    found = report(save(tmp_path / "a", snapshot))
    (device,) = found["devices"]
    assert (device["peak_requested_bytes"], device["peak_reserved_bytes"]) == (45 * MiB, 100 * MiB)
    assert kinds(found) == ["truncated"]
    assert "max_entries" in found["findings"][0]["message"]


def test_a_late_start_is_a_note_and_its_memory_is_shown_as_such(tmp_path):
    trace = [event("alloc", 10, 5, frames(21)), *free(10, 5)]
    snapshot = {"segments": [segment([block(10), block(10, "inactive")])], "device_traces": [trace]}
    found = report(save(tmp_path / "a", snapshot))
    first = found["devices"][0]["holders"][0]
    assert (first["attribution"], first["bytes"], kinds(found)) == ("before_history", 10 * MiB, [])
    assert "10.0 MiB already live" in found["notes"][0]


@pytest.mark.parametrize("shape", ["empty traces", "no traces", "bare list"])
def test_with_no_history_it_gives_the_state_and_says_how_to_record(tmp_path, shape):
    segments = [
        segment([block(3), block(4, "active_pending_free"), block(9, "inactive")], device=2)
    ]
    snapshot = {
        "empty traces": {"segments": segments, "device_traces": [[], [], []]},
        "no traces": {"segments": segments},
        "bare list": segments,
    }[shape]
    (device,) = report(save(tmp_path / "a", snapshot))["devices"]
    assert (device["device_index"], device["events"]) == (2, 0)
    assert (device["peak_requested_bytes"], device["peak_reserved_bytes"]) == (7 * MiB, 16 * MiB)
    assert "_record_memory_history" in cli("report", tmp_path / "a").stdout


def test_a_snapshot_of_nothing_has_no_devices(tmp_path):
    assert report(save(tmp_path / "a", {"segments": [], "device_traces": [[]]}))["devices"] == []
    assert "No memory was recorded" in cli("peak", tmp_path / "a").stdout


def test_an_oom_has_no_address_and_a_snapshot_entry_is_no_allocation(tmp_path):
    snapshot = training(steps=1)
    oom = {"action": "oom", "size": 200 * MiB, "device_free": 3 * MiB, "frames": frames(40)}
    snapshot["device_traces"][0] += [oom, event("snapshot", 0, 999), event("snapshot", 0, 999)]
    (device,) = report(save(tmp_path / "a", snapshot))["devices"]
    assert (device["events"], device["peak_requested_bytes"], device["ooms"]) == (11, 45 * MiB, 1)
    assert cli("report", tmp_path / "a").stdout.startswith("Out of memory on cuda:0")
    last = device["last_oom"]
    assert (last["bytes"], last["device_free_bytes"], last["site"]["line"]) == (
        200 * MiB,
        3 * MiB,
        40,
    )


@pytest.mark.parametrize("skipped", ["free_requested", "free_completed"])
def test_a_history_that_skips_one_half_of_each_free_has_the_same_peak(tmp_path, skipped):
    snapshot = training()
    snapshot["device_traces"] = [
        [it for it in snapshot["device_traces"][0] if it["action"] != skipped]
    ]
    assert report(save(tmp_path / "a", snapshot))["devices"][0]["peak_requested_bytes"] == 45 * MiB


def test_the_oldest_blocks_have_their_size_and_stack_under_history(tmp_path):
    history = [{"addr": BASE, "real_size": 1000, "frames": frames(7)}]
    blocks = [
        {"size": 1024, "state": it, "history": history} for it in ("inactive", "active_allocated")
    ]
    (holder,) = report(save(tmp_path / "a", [segment(blocks)]))["devices"][0]["holders"]
    assert (holder["bytes"], holder["site"]["line"]) == (1000, 7)


def test_a_pipe_can_be_read(tmp_path):
    result = cli("report", "/dev/stdin", input=json.dumps(training()))
    assert "45.0 MiB" in result.stdout

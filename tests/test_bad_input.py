"""What cannot be read gets exit 2 and its cause."""

import gzip
import json
import os
import pickle
import random
import resource

import memgauge
import pytest
import zstandard
from snapshots import event, frames, free, save, training
from support import ROOT, cli, inspect, report

PICKLE = pickle.dumps(training(), 4)
JSON = json.dumps(training()).encode()


def refusal(path):
    result = cli("report", path)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    assert result.stderr.startswith(f"memgauge: error: {path}: ")
    return result.stderr.removeprefix(f"memgauge: error: {path}: ")


def changed(change):
    snapshot = training()
    change(snapshot)
    return pickle.dumps(snapshot)


def shared_over_and_over():
    segment = training()["segments"][0]
    segment["blocks"] *= 20_000
    return pickle.dumps([segment] * 20_000)


CASES = {
    "0 bytes": (b"", "empty"),
    "half a pickle": (PICKLE[: len(PICKLE) // 2], "cut off"),
    "half a json": (JSON[: len(JSON) // 2], "cut off"),
    "half a gzip": (gzip.compress(PICKLE)[:200], "cut off"),
    "a gzip with no checksum": (gzip.compress(PICKLE)[:-8], "cut off"),
    "half a zstd": (zstandard.compress(PICKLE)[:200], "cut off"),
    "half an html": (b'<html>[{"name": "a", "base64": "gASVAAAA', "cut off"),
    "another page": (b"<!DOCTYPE html><p>404</p>", "HTML page with no snapshot"),
    "text": (b"step 1 loss 4.2\n", "neither"),
    "other data": (pickle.dumps({"loss": [1, 2]}), "not a memory snapshot"),
    "other json": (b'{"lr": 0.1}', "not a memory snapshot"),
    "broken json": (b'{"segments": [,]}', "line 1 column 15"),
    "deep json": (b"[" * 100_000, "recursion limit"),
    "utf-16": (JSON.decode().encode("utf-16"), "UTF-16"),
    "protocol 0": (pickle.dumps(training(), 0), "protocol 0 or 1"),
    "an lfs pointer": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "a size that is text": (
        changed(lambda it: it["device_traces"][0][3].update(size="5")),
        "entry 3 of device 0's trace has no valid 'size'",
    ),
    "a negative size": (
        changed(lambda it: it["segments"][0].update(total_size=-1)),
        "'total_size'",
    ),
    "a huge string": (b"\x80\x04\x8d" + (1 << 60).to_bytes(8, "little"), "longer than 64 MiB"),
    "a huge memo": (b"\x80\x04Nr\xff\xff\xff\x7f.", "memo skips ahead"),
    "endless sharing": (shared_over_and_over(), "over and over"),
    "endless gzip": (gzip.compress(gzip.compress(gzip.compress(gzip.compress(PICKLE)))), "several"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_cause_is_named(tmp_path, case):
    content, cause = CASES[case]
    (tmp_path / "a").write_bytes(content)
    assert cause in refusal(tmp_path / "a")


def packed(start, unit, mib):
    """A small zstd file of `start`, and then `unit` over and over."""
    frame = zstandard.compress(unit * ((16 << 20) // len(unit)))
    return zstandard.compress(start) + frame * (mib // 16)


def distinct_strings():
    pieces = (b"X" + (1 << 24).to_bytes(4, "little") + bytes([it]) * (1 << 24) for it in range(64))
    return b"".join(map(zstandard.compress, [b"\x80\x04", *pieces]))


def copies_of_a_long_stack():
    start = pickle.dumps(frames(1)[:1] * 999, 2)[:-1] + b"q\x00"
    return packed(start, b"h\x00Na0", 16)


BOMBS = {
    "trailing zeros": (lambda: packed(PICKLE, b"\0", 1 << 16), "5,000 times"),
    "an endless page": (lambda: packed(b"<html>", b"x", 1 << 16), "5,000 times"),
    "an endless memo": (lambda: packed(b"\x80\x04N", b"\x94", 4096), "100 times"),
    "endless dicts": (lambda: packed(b"\x80\x04", b"}NNs0", 4096), "100 times"),
    "endless nesting": (lambda: packed(b"\x80\x04N", b"\x85", 4096), "100 times"),
    "endless marks": (lambda: packed(b"\x80\x04", b"(", 4096), "open at once"),
    "long strings": (distinct_strings, "100 times"),
    "copied lists": (copies_of_a_long_stack, "100 times"),
    "an endless json string": (lambda: packed(b'{"segments": "', b"x", 4096), "64 MiB"),
    "an endless json list": (lambda: packed(b'{"segments": [', b"[0],", 4096), "100 times"),
}


@pytest.mark.parametrize("case", BOMBS)
def test_a_small_file_cannot_take_much_memory_or_time(tmp_path, case):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (1536 << 20, -1))
        resource.setrlimit(resource.RLIMIT_CPU, (60, -1))

    make, words = BOMBS[case]
    (tmp_path / "a").write_bytes(make())
    result = cli("report", tmp_path / "a", preexec_fn=limit)
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr


def test_a_stack_or_a_name_past_the_limit_is_cut(tmp_path):
    snapshot = training()
    snapshot["device_traces"][0][2]["frames"] = frames(20, "x" * 20_000)[2:] * 20_000
    read = inspect(save(tmp_path / "a", snapshot))
    stack = read["stacks"][read["devices"]["cuda:0"][2][4]]
    assert (len(stack), len(stack[0][0])) == (8192, 8192)


def test_a_trace_too_tangled_to_replay_is_still_reported(tmp_path):
    trace = [event("segment_alloc", 0, 10**6), *(event("alloc", 2 * it, 2) for it in range(50_000))]
    trace += [each for it in range(0, 50_000, 2) for each in free(2 * it, 2)]
    path = save(tmp_path / "a", {"segments": [], "device_traces": [trace]})
    assert report(path)["devices"][0]["events"] == len(trace)
    assert "too many to replay" in cli("tune", path).stderr


def test_a_missing_path_and_an_empty_folder_are_named(tmp_path):
    assert "no such file" in refusal(tmp_path / "absent")
    assert "holds no snapshot or capture" in refusal(tmp_path)


def test_checkpoints_and_profiler_traces_are_told_as_such(tmp_path):
    import safetensors.torch
    import torch

    model = torch.nn.Linear(2, 2)
    torch.save(model.state_dict(), tmp_path / "zip")
    torch.save(model.state_dict(), tmp_path / "legacy", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "safe")
    save(tmp_path / "state", model.state_dict())
    save(tmp_path / "module", model)
    for name in ("zip", "legacy", "safe", "state", "module"):
        assert "model checkpoint" in refusal(tmp_path / name)

    with torch.profiler.profile() as profile:
        model(torch.ones(2))
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    (tmp_path / "trace.gz").write_bytes(gzip.compress((tmp_path / "trace.json").read_bytes()))
    for name in ("trace.json", "trace.gz"):
        assert "profiler trace" in refusal(tmp_path / name)


@pytest.mark.parametrize("protocol", [2, 4])
def test_nothing_in_a_pickle_is_run(tmp_path, protocol):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    path = save(tmp_path / "a", {**training(), "extra": Trap()}, protocol)
    assert "would run code (posix.mkdir)" in refusal(path)
    assert not (tmp_path / "sprung").exists()


def test_a_snapshot_cut_at_any_byte_is_said_to_be_cut(tmp_path):
    for whole in (PICKLE, pickle.dumps(training(1), 2), json.dumps(training(1)).encode()):
        for cut in range(1, len(whole)):
            (tmp_path / "a").write_bytes(whole[:cut])
            with pytest.raises(memgauge.ReadError, match=r"a: the file is cut off"):
                memgauge.load(tmp_path / "a")


def test_random_damage_gives_an_answer_or_a_refusal_and_never_a_panic(tmp_path):
    rng = random.Random(0)
    capture = (ROOT / "tests/fixtures/version-1.memgauge").read_bytes()
    outcomes = set()
    for _ in range(3000):
        data = bytearray(rng.choice([PICKLE, JSON, capture]))
        for _ in range(rng.randint(1, 4)):
            data[rng.randrange(len(data))] = rng.choice([rng.randrange(256), rng.choice(data)])
        (tmp_path / "a").write_bytes(data)
        try:
            outcomes.add(type(memgauge.load(tmp_path / "a").peak()))
        except memgauge.ReadError as error:
            outcomes.add(type(error))
    assert outcomes == {memgauge.Peak, memgauge.ReadError}


def test_in_a_folder_the_other_ranks_are_still_reported(tmp_path):
    save(tmp_path / "rank0.pickle", training())
    (tmp_path / "rank1.pickle").write_bytes(b"")
    (tmp_path / "rank2.pickle").write_bytes(PICKLE[:99])
    save(tmp_path / "rank3.pickle", training(activations=60))
    result = cli("report", "--json", tmp_path)
    found = json.loads(result.stdout)
    assert (result.returncode, [device["rank"] for device in found["devices"]]) == (2, [0, 3])
    assert "rank1.pickle: the file is empty" in result.stderr
    assert "rank2.pickle: the file is cut off" in result.stderr
    assert len(found["unreadable"]) == len(memgauge.load(tmp_path).report().unreadable) == 2


def test_a_folder_may_hold_other_things_too(tmp_path):
    save(tmp_path / "snapshot", training())
    (tmp_path / "config.json").write_text('{"lr": 0.1}')
    (tmp_path / "log.txt").write_text("[12:00] started\n")
    (tmp_path / ".snapshot.tmp").write_bytes(PICKLE[:99])
    (tmp_path / "checkpoints").mkdir()
    os.mkfifo(tmp_path / "control")
    assert len(report(tmp_path)["files"]) == 1


def test_a_trainers_folder_points_to_the_captures_below_it(tmp_path):
    (tmp_path / "config.json").write_text('{"lr": 0.1}')
    (tmp_path / "memgauge").mkdir()
    result = cli("report", tmp_path)
    assert (result.returncode, "config.json" in result.stderr) == (2, False)
    assert f"try {tmp_path}/memgauge" in result.stderr
    save(tmp_path / "snapshot", training())
    assert len(report(tmp_path)["files"]) == 1

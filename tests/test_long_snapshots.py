"""A long pickle takes the reader's fast paths, and must give what the same data gives as JSON."""

import json
import random

import pytest
from snapshots import frames, save
from support import cli, inspect

# Each width of a number has its own opcode, and a set top bit needs one more byte.
NUMBERS = [0, 255, 256, 65535, 65536, 2**31 - 1, 2**31, 2**39, 2**47 - 1, 2**47, 2**55, 2**61]
ACTIONS = ["alloc", "free_requested", "free_completed", "snapshot", "from_a_later_torch"]


def long_trace(seed, count):
    dice, stacks = random.Random(seed), [frames(line) for line in range(300)]
    usual = [dice.sample(NUMBERS, 2) for _ in range(4)]

    def entry():
        numbers = [dice.choice(it if dice.random() < 0.99 else NUMBERS) for it in usual]
        found = {"action": dice.choice(ACTIONS)}
        found.update(zip(["addr", "size", "stream", "time_us"], numbers, strict=True))
        # PyTorch makes a new string and a new tuple for each event.
        found["compile_context"] = "/".join("NA")
        found["pool_id"] = (0, int(dice.random() < 0.01))
        found["frames"] = list(dice.choice(stacks)) if dice.random() < 0.7 else []
        return dict(reversed(found.items())) if dice.random() < 0.01 else found

    return [entry() for _ in range(count)]


@pytest.mark.parametrize(("seed", "protocol"), [(0, 4), (1, 4), (2, 5), (3, 2)])
def test_a_long_pickle_equals_its_json(tmp_path, seed, protocol):
    snapshot = {"segments": [], "device_traces": [long_trace(seed, 45_000)]}
    (tmp_path / "a.json").write_text(json.dumps(snapshot))
    pickled = inspect(save(tmp_path / "a.pickle", snapshot, protocol))
    assert pickled == inspect(tmp_path / "a.json")
    known = [it for it in snapshot["device_traces"][0] if it["action"] != ACTIONS[-1]]
    (events,) = pickled["devices"].values()
    assert [it[1:4] for it in events] == [[it["addr"], it["size"], it["stream"]] for it in known]


def test_a_negative_size_is_refused_among_events_of_its_layout(tmp_path):
    trace = [{"action": "alloc", "addr": it, "size": 1 << 20, "stream": 0} for it in range(200)]
    trace[150]["size"] = -(1 << 20)
    result = cli("report", save(tmp_path / "a", {"segments": [], "device_traces": [trace]}))
    assert "entry 150 of device 0's trace has no valid 'size'" in result.stderr

"""Small snapshots in PyTorch's shape, with figures that can be worked out by hand."""

import pickle

from support import MiB

TORCH = {"filename": "/v/lib/python3.11/site-packages/torch/nn/functional.py", "name": "linear"}
NATIVE = {"filename": "??", "name": "c10::cuda::malloc", "line": 0}
BASE = 0x7F00_0000_0000


def frames(line, file="/work/model.py"):
    return [NATIVE, {**TORCH, "line": 9}, {"filename": file, "name": "forward", "line": line}]


def event(action, mib_offset, mib, stack=(), **extra):
    address, size = BASE + mib_offset * MiB, mib * MiB
    return {
        "action": action,
        "addr": address,
        "size": size,
        "stream": 0,
        "frames": list(stack),
        **extra,
    }


def free(mib_offset, mib):
    return [event("free_requested", mib_offset, mib), event("free_completed", mib_offset, mib)]


def block(mib, state="active_allocated", stack=()):
    return {"size": mib * MiB, "requested_size": mib * MiB, "state": state, "frames": list(stack)}


def segment(blocks, device=0):
    size = sum(each["size"] for each in blocks)
    return {"device": device, "address": BASE, "total_size": size, "stream": 0, "blocks": blocks}


def training(steps=3, activations=30):
    """10 MiB of weights at line 5, and each step `activations` at line 20 and 5 MiB at line 21."""
    trace = [event("segment_alloc", 0, 100), event("alloc", 0, 10, frames(5))]
    annotations = []
    for _ in range(steps):
        trace += [event("alloc", 20, activations, frames(20)), event("alloc", 10, 5, frames(21))]
        trace += free(20, activations) + free(10, 5)
        for stage in ("START", "END"):
            annotations.append(
                {"name": "Optimizer.step#SGD.step", "stage": stage, "time_us": len(trace)}
            )
    for time_us, entry in enumerate(trace, 1):
        entry["time_us"] = time_us
    return {
        "segments": [segment([block(10, stack=frames(5)), block(90, "inactive")])],
        "device_traces": [trace],
        "external_annotations": annotations,
    }


def in_a_library(snapshot):
    """Moves each line of the model into a library, which one line of `train.py` calls."""
    for entry in snapshot["device_traces"][0]:
        if entry["frames"]:
            inner = frames(entry["frames"][-1]["line"], "/v/site-packages/trl/net.py")
            entry["frames"] = inner + frames(3, "train.py")[2:]
    return snapshot


def save(path, snapshot, protocol=4):
    path.write_bytes(pickle.dumps(snapshot, protocol))
    return path

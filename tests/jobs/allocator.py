"""Runs seeded workloads on PyTorch's real allocator, and leaves a snapshot of each.

The device of 4 GiB runs each by default. Under other settings, each runs on the device that its
seed picks, and prints a line of JSON with what it came to.
"""

import contextlib
import gc
import itertools
import json
import random
import sys

import torch
from torch import nn

MiB = 1 << 20
CAPACITY, LARGE = torch.cuda.mem_get_info()[1], 4096 * MiB
OPTIONS = [
    ["expandable_segments:True"],
    ["max_split_size_mb:40", "max_split_size_mb:64,max_non_split_rounding_mb:50"],
    ["roundup_power2_divisions:4", "roundup_power2_divisions:[2:2,16:8,>:4]"],
    ["large_segment_size_mb:12", "large_segment_size_mb:36"],
    [
        "per_process_memory_fraction:0.17",
        "per_process_memory_fraction:0.2,garbage_collection_threshold:0.6",
    ],
]
MODEL_SETTINGS = ["expandable_segments:True", "max_split_size_mb:32", "roundup_power2_divisions:4"]
STREAMS = [torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()]


def configure(setting):
    """Not every option goes back to its default when it is left out."""
    defaults = {"expandable_segments": False, "large_segment_size_mb": 20}
    first = [f"{key}:{value}" for key, value in defaults.items() if key not in setting]
    torch._C._accelerator_setAllocatorSettings(",".join([*first, setting]).strip(","))
    _, _, fraction = setting.partition("per_process_memory_fraction:")
    torch.cuda.set_per_process_memory_fraction(float(fraction.split(",")[0] or 1))


def run(work, path, setting=""):
    gc.collect()
    gc.freeze()
    torch._C._cuda_clearCublasWorkspaces()
    # A failure can leave an empty reservation, which goes only once it has been used.
    configure("expandable_segments:True")
    for stream, size in itertools.product(STREAMS * 2, [1, 2 * MiB]):
        with torch.cuda.stream(stream):
            torch.empty(size, dtype=torch.uint8, device="cuda")
        torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    configure(setting)
    torch.cuda.memory._record_memory_history(stacks="python")
    with contextlib.suppress(torch.cuda.OutOfMemoryError):
        work()
    torch.cuda.memory._dump_snapshot(path)
    actions = [it["action"] for it in torch.cuda.memory._snapshot()["device_traces"][0]]
    torch.cuda.memory._record_memory_history(None)
    statistics = torch.cuda.memory_stats()
    return {
        "setting": setting,
        "capacity": CAPACITY,
        "rerun": path,
        "peak_reserved_bytes": statistics["reserved_bytes.all.peak"],
        "retries": statistics["num_alloc_retries"],
        "driver_calls": sum(it.startswith("segment") for it in actions),
        "oom": "oom" in actions,
    }


def churn(seed):
    dice, live = random.Random(seed), []
    streams = STREAMS[: 1 + seed % 3]
    for _ in range(400):
        roll = dice.random()
        if roll < 0.01:
            # A call that releases nothing leaves no trace.
            with torch.cuda.stream(STREAMS[2]):
                torch.empty(150 * MiB, dtype=torch.uint8, device="cuda")
            torch.cuda.empty_cache()
        elif roll < 0.06:
            torch.cuda.synchronize()
        elif live and (roll < 0.45 or sum(it.nbytes for it in live) > 350 * MiB):
            tensor = live.pop(dice.randrange(len(live)))
            if seed % 2 and dice.random() < 0.3:
                with torch.cuda.stream(STREAMS[1]):
                    torch.cuda._sleep(10**11)
                tensor.record_stream(STREAMS[1])
            del tensor
        else:
            edge = dice.choice([1, 10, 20, 40]) * MiB + dice.choice([-512, -1, 0, 1])
            size = dice.choice(
                [edge, int(2 ** dice.uniform(0, 27)), int(2 ** dice.uniform(19, 27))]
            )
            with torch.cuda.stream(dice.choice(streams)):
                live.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    torch.cuda.synchronize()


def random_cases(count):
    singles = ["", *(each for option in OPTIONS for each in option)]
    for seed in range(count):
        dice = random.Random(seed)
        mix = ",".join(dice.choice(it) for it in OPTIONS if dice.random() < 0.45)
        setting = singles[seed // 3] if seed // 3 < len(singles) else mix
        capacity = LARGE if "fraction" in setting else dice.choice([600 * MiB, 800 * MiB])
        yield str(seed), lambda seed=seed: churn(seed), [(setting, capacity)]


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=16_000, num_hidden_layers=3, **sizes))
    return model, lambda n: model(it := torch.ones(4, 9 * n, dtype=torch.long), labels=it).loss


def convolutions():
    layers = [(nn.Conv2d(16 << it, 32 << it, 3), nn.ReLU(), nn.MaxPool2d(2)) for it in range(3)]
    model = nn.Sequential(*(each for layer in layers for each in layer))
    return model, lambda n: model(torch.ones(16, 16, 3 * n, 160)).sum()


def encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, batch_first=True), 3)
    return model, torch.autocast("cuda", torch.bfloat16)(
        lambda n: model(torch.ones(n, 128, 512)).sum()
    )


def train(build):
    with torch.device("cuda"):
        (model, loss), dice = build(), random.Random(0)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(8):
            loss(dice.randrange(20, 80)).backward()
            optimizer.step()
            optimizer.zero_grad()


def model_cases():
    for build in llama, convolutions, encoder:
        yield build.__name__, lambda it=build: train(it), [(it, LARGE) for it in MODEL_SETTINGS]


def is_refused(setting):
    try:
        torch._C._accelerator_setAllocatorSettings(setting)
    except (RuntimeError, ValueError, IndexError):
        return True
    return False


for name, work, variants in [*random_cases(int(sys.argv[1])), *model_cases()]:
    if CAPACITY == LARGE:
        assert not run(work, f"{name}.pickle")["oom"]
    for number, (setting, capacity) in enumerate(variants):
        if capacity == CAPACITY:
            print(json.dumps({"name": name, **run(work, f"{name}-{number}.pickle", setting)}))
for setting in sys.argv[2:]:
    configure("")
    print(json.dumps({"tried": setting, "refused": is_refused(setting)}))

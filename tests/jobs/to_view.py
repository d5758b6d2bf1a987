"""Leaves a healthy run, a leak, a failure and a job of many ranks, on a simulated GPU of 24 GiB."""

import contextlib
import gc
import os
import random
import sys

import memgauge
import torch
from torch import nn
from torch.nn import functional as F

WIDTH, WORDS = 2048, 32_000
RANKS, STEPS = int(sys.argv[1]), int(sys.argv[2])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 16, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        hidden = F.gelu(self.up(x))
        return x + self.down(hidden)


def build(layers=6):
    with torch.device("cuda"):
        blocks = (Block() for _ in range(layers))
        model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS))
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def loss_of(model, length):
    tokens = torch.randint(WORDS, (4, length), device="cuda")
    logits = model(tokens)
    return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def step(model, optimizer, length):
    loss_of(model, length).backward()
    optimizer.step()
    optimizer.zero_grad()


def scratch():
    return torch.empty(3 << 30, dtype=torch.uint8, device="cuda")


scratch.__code__ = scratch.__code__.replace(co_name="<img src=x onerror=alert(1)>\x1b[31m")
if sys.version_info >= (3, 11):
    scratch.__code__ = scratch.__code__.replace(co_qualname=scratch.__code__.co_name)


def healthy():
    model, optimizer = build()
    for number in range(6):
        step(model, optimizer, 1024 + 128 * (number % 3))
        if number == 3:
            gc.collect()


def spiky():
    for number in range(6000):
        torch.empty(1 << 20, device="cuda")
        if number == 4321:
            scratch()


def leak():
    (model, optimizer), losses = build(), []
    for _ in range(12):
        step(model, optimizer, 1024)
        losses.append(loss_of(model, 96))


def failure():
    model, optimizer = build()
    with contextlib.suppress(torch.cuda.OutOfMemoryError):
        for length in range(1200, 9000, 170):
            step(model, optimizer, length)


def rank(number):
    (model, optimizer), dice = build(layers=1), random.Random(number)
    for each in range(STEPS):
        is_odd = (number, each) == (RANKS * 2 // 3, STEPS * 2 // 3)
        step(model, optimizer, 2600 if is_odd else dice.randrange(900, 1500))


def record(name, work, *arguments):
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    with memgauge.Session(name):
        work(*arguments)


for work in healthy, spiky, leak, failure:
    record(work.__name__, work)

torch.cuda.empty_cache()
torch.cuda.memory._record_memory_history(stacks="python")
healthy(), scratch()
torch.cuda.memory._dump_snapshot("snapshot.pickle")
torch.cuda.memory._record_memory_history(None)

for number in range(RANKS):
    os.environ.update(RANK=str(number), WORLD_SIZE=str(RANKS))
    record("ranks", rank, number)

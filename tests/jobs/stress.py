"""Trains on several threads while it forks, takes signals and damages the output folder.

Usage: stress.py SEED [record]. What it prints and its exit code depend on the seed alone.
"""

import contextlib
import gc
import hashlib
import os
import random
import shutil
import signal
import sys
import threading
import time
import warnings
from pathlib import Path

import torch

SEED, RECORD = int(sys.argv[1]), "record" in sys.argv
OUT = Path("memgauge-out")
THREADS, STEPS = 3, 30
results, caught = {}, []


def session(dice):
    if not RECORD:
        return contextlib.nullcontext()
    import memgauge

    window = memgauge.Window(dice.randint(1, 9), dice.randint(9, 99), signal=signal.SIGUSR2)
    return memgauge.Session(OUT, gc=dice.choice([None, "auto", 5]), window=window, max_size="1MB")


def train(number):
    dice, numbers = random.Random(SEED + number), torch.Generator().manual_seed(SEED + number)
    model = torch.nn.Linear(16, 16)
    for parameter in model.parameters():
        parameter.data = torch.randn(parameter.shape, generator=numbers)
    optimizer, leaked = torch.optim.Adam(model.parameters()), []
    with session(dice) if number % 2 else contextlib.nullcontext() as own:
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss = model(torch.randn(4, 16, generator=numbers)).square().sum()
            loss.backward(), optimizer.step(), leaked.append(loss)
            cycle = [torch.empty(100_000)]
            cycle.append(cycle)
            if own and dice.random() < 0.3:
                dice.choice([own.step, own.step, own.dump, own.collect])()
    results[number] = model.weight.tolist()


def damage(dice):
    files = [path for path in OUT.rglob("*") if path.is_file()]
    path = dice.choice(files) if files else OUT / "none"
    dice.choice(
        [
            lambda: os.truncate(path, dice.choice([0, 40, 5000, 200_000])),
            lambda: path.write_bytes(dice.randbytes(dice.choice([10, 300_000]))),
            lambda: path.rename(path.with_suffix(".moved")),
            lambda: path.chmod(0),
            path.unlink,
            lambda: shutil.rmtree(OUT),
            lambda: (shutil.rmtree(OUT), OUT.write_text("a file in the folder's place")),
            OUT.unlink,
        ]
    )()


def fork(dice):
    child = os.fork()
    if child == 0:
        torch.empty(1000)
        os._exit(5)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5


def send_signal(dice):
    before = len(caught)
    os.kill(os.getpid(), dice.choice([signal.SIGUSR2, signal.SIGALRM]))
    while len(caught) == before:
        time.sleep(0.001)


def main():
    dice = random.Random(SEED)
    warnings.simplefilter("ignore", DeprecationWarning)
    sys.setswitchinterval(dice.choice([1e-5, 1e-3]))
    for number in (signal.SIGUSR2, signal.SIGALRM):
        signal.signal(number, lambda *_: caught.append(1))
    # The first update imports much of torch, which is not safe on several threads at once.
    torch.optim.Adam([torch.ones(1, requires_grad=True)]).step()
    # Collections over all of torch are slow, so most seeds leave that out of them.
    if SEED % 50 != 3:
        gc.freeze()
    code = dice.choice([0, 0, 3])
    threads = [threading.Thread(target=train, args=(number,)) for number in range(THREADS)]
    with session(dice):
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            time.sleep(dice.random() / 20)
            with contextlib.suppress(OSError):
                dice.choice([damage, fork, send_signal, send_signal])(dice)
    print(len(results), hashlib.sha256(repr(sorted(results.items())).encode()).hexdigest())
    print(gc.isenabled())
    sys.exit(code)


main()

"""The recorder over a long run, and under SIGKILL. `make soak` runs these at full length."""

import json
import os

from support import MiB

FULL = bool(os.environ.get("MEMGAUGE_SOAK"))


def test_a_long_run_has_flat_memory_and_keeps_its_cap(job):
    steps, cap = (5000, 64 * MiB) if FULL else (150, 2 * MiB)
    result = job.write(f"""
        import json, memgauge, random
        def use(size):
            return torch.empty(size).dim()
        sizes, memory, disk = random.Random(0).choices(range(1, 30_000), k=100_003), [], 0
        with memgauge.Session("memgauge-out", max_size={cap}) as session:
            for step in range({steps}):
                # New code at each step, as with `torch.compile` or `eval`.
                exec("\\n" * (step % 500) + "def work(sizes): all(map(use, sizes))")
                work(sizes[step * 7919 % 90_000 :][:10_001])
                session.step()
                memory.append(resident())
                disk = max(disk, sum(it.stat().st_size for it in os.scandir("memgauge-out")))
        print(json.dumps([memory[{steps} // 5], max(memory), disk]))
    """).python(timeout=3000)
    (early, most, disk), (device,) = json.loads(result.stdout), job.report()["devices"]
    print(f"{device['events']:,} events, {most - early:,} bytes gained, {disk:,} on disk")
    assert (device["steps"], device["events"]) == (steps, steps * 20_002)
    assert most - early < 8 * MiB
    assert cap / 2 < disk <= cap


def test_whenever_it_is_killed_its_capture_opens_with_every_finished_step(job):
    kills = 200 if FULL else 15
    result = job.write(f"""
        import json, memgauge, mmap, random, threading
        memgauge.Session("warm").start().close()
        finished, dice = memoryview(mmap.mmap(-1, 8)).cast("q"), random.Random(0)
        def churn():
            while True:
                torch.empty(dice.randrange(1, 9999))
        def train(folder):
            with memgauge.Session(folder, max_size="1MB") as session:
                threading.Thread(target=churn, daemon=True).start()
                while True:
                    kept = [torch.empty(7 * it) for it in range(dice.randrange(300))]
                    session.step()
                    finished[0] += 1
        for number in range({kills}):
            finished[0] = 0
            if (child := os.fork()) == 0:
                train(str(number))
            while not finished[0]:
                time.sleep(0.002)
            time.sleep(dice.random() ** 3 * {3 if FULL else 1})
            os.kill(child, signal.SIGKILL), os.waitpid(child, 0)
            trace = memgauge.load(str(number))
            kinds = [it.kind for it in trace.findings]
            print(json.dumps([finished[0], trace.devices[0].steps, kinds]))
    """).python(timeout=3000)
    rows = [json.loads(it) for it in result.stdout.splitlines()]
    print(f"{len(rows)} kills, after {min(rows)[0]} to {max(rows)[0]} steps")
    assert len(rows) == kills
    for finished, recorded, kinds in rows:
        assert (recorded - finished in (0, 1), "killed" in kinds) == (True, True)

"""A dry run of a distributed job: its launchers, its collectives and its kinds of rank."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from support import BIN, MEMGAUGE, MiB, allocations, eventually

JOIN = """
    import json, torch.distributed as dist
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    rank, size = dist.get_rank(), dist.get_world_size()
    def say(*values): os.write(2, json.dumps([rank, *values]).encode() + b"\\n")
"""


def said(result):
    lines = (json.loads(it) for it in result.stderr.splitlines() if re.match(r"\[\d", it))
    return {rank: values for rank, *values in lines}


def gpus(job):
    return {it["rank"]: it for it in job.report()["devices"] if it["device_type"] == "cuda"}


def test_collectives_act_as_if_the_other_ranks_were_like_rank_1(job):
    result = job.write(f"""{JOIN}
    of = lambda *values: torch.tensor(values, device="cuda")
    dist.all_reduce(total := of(10 if rank else 3))
    dist.all_reduce(highest := of(10 if rank else 3), dist.ReduceOp.MAX)
    from torch.distributed._functional_collectives import all_reduce
    assert all_reduce(of(10 if rank else 3), "min", dist.group.WORLD).tolist() == [3]
    dist.all_reduce(mean := of(4.0 if rank else 0.0), dist.ReduceOp.AVG)
    dist.all_reduce(slots := of(*(5 * (it == rank) for it in range(size))))
    dist.broadcast(seed := of(42 * (rank == 0)), 0)
    dist.all_gather_into_tensor(gathered := of(0, 0, 0, 0), of(rank + 1))
    dist.reduce_scatter_tensor(share := of(0), of(1, 2, 3, 4))
    dist.all_to_all_single(counts := of(0, 0, 0, 0), of(1, 2, 3, 4))
    dist.scatter(piece := of(0), None if rank else [of(it + 7) for it in range(size)])
    dist.all_reduce(on_host := torch.ones(1), group=dist.new_group(backend="gloo"))
    dist.all_gather_object(names := [None] * size, f"rank {{rank}}")
    dist.broadcast_object_list(settings := [None if rank else {{"lr": 3}}])
    tensors = total, highest, mean, slots, seed, gathered, share, counts, piece, on_host
    say(dist.get_backend(), names, settings, *(it.tolist() for it in tensors))
    """).dry_run("--world-size=4")
    same = [
        "nccl",
        ["rank 0", *["rank 1"] * 3],
        [{"lr": 3}],
        [33],
        [10],
        [3],
        [5] * 4,
        [42],
        [1, 2, 2, 2],
    ]
    assert said(result) == {0: [*same, [4], [1] * 4, [7], [4]], 1: [*same, [8], [2] * 4, [8], [4]]}
    assert "guess" not in result.stdout


def test_the_list_forms_of_collectives_go_through_one_buffer(job):
    job.write(f"""{JOIN}
    parts = [spike(8, "cuda") for _ in range(size)]
    dist.all_gather(parts, parts[0])
    dist.reduce_scatter(parts[0], parts)
    dist.all_gather([part[: 5 + at] for at, part in enumerate(parts)], parts[0][:5])
    """).dry_run("--world-size=4", "--rank=0")
    assert [it.bytes // MiB for it in allocations(job.out, "cuda")] == [8, 8, 8, 8, 32, 32]


def test_the_allowance_for_nccl_follows_the_groups_and_operations_in_use(job):
    result = job.write(f"""{JOIN}
    x, steps = torch.ones(8, device="cuda"), []
    def note():
        free, total = torch.cuda.mem_get_info()
        steps.append((total - free - torch.cuda.memory_reserved()) >> 20)
    unused, pair, on_host = dist.new_group(), dist.new_group([0, 1]), dist.new_group(backend="gloo")
    dist.barrier(on_host), note()
    dist.all_reduce(x), dist.all_reduce(x), note()
    dist.all_reduce(x, group=pair), note()
    dist.all_to_all_single(torch.empty_like(x), x), note()
    say(*steps)
    """).dry_run("--world-size=8", "--rank=0")
    assert said(result) == {0: [768, 1520, 1520 + 544, 1520 + 544 + 7 * 448]}
    assert job.gpu()["fit"]["overhead_bytes"] == 5200 * MiB


def test_a_job_that_leaves_no_room_for_nccl_does_not_fit(job):
    job.write(f"{JOIN}\n    kept = spike(3000, 'cuda'); dist.barrier()")
    job.dry_run("--world-size=8", "--rank=0", "--capacity=4GiB", code=1)
    assert (job.gpu()["fit"]["fits"], job.gpu()["fit"]["needed_bytes"]) == (False, 4520 * MiB)
    job.dry_run("--world-size=8", "--rank=0", "--capacity=4GiB", "--overhead=1GiB")


def test_the_context_of_a_t4_is_small(job):
    job.write("spike(1, 'cuda')").dry_run("--gpu", "t4")
    assert 100 * MiB <= job.gpu()["fit"]["overhead_bytes"] <= 140 * MiB


@pytest.mark.parametrize("busy", [0, 1])
def test_the_verdict_is_that_of_the_worst_kind_of_rank(job, busy):
    job.write(f"{JOIN}\n    kept = spike(5000 if bool(rank) == {busy} else 1, 'cuda')")
    result = job.dry_run("--world-size=1024", "--capacity=4GiB", code=1)
    assert "It does not fit" in result.stdout
    assert f"Out of memory on rank {busy}" in result.stdout
    assert "Ranks 0 and 1 stand for all 1,024 ranks" in result.stdout
    assert set(gpus(job)) == {0, 1}


def test_each_stage_of_a_pipeline_is_played_once(job):
    result = job.write(f"""{JOIN}
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B
    stage, pipeline = rank // 64, dist.new_subgroups_by_enumeration(
        [list(range(first, size, 64)) for first in range(64)])[0]
    widths = [256, 512, 4096, 128]
    part = torch.nn.Linear(widths[stage], widths[stage + 1], bias=False).cuda()
    wrapped = PipelineStage(part, stage, 3, part.weight.device, group=pipeline)
    schedule = Schedule1F1B(wrapped, n_microbatches=4, loss_fn=torch.nn.functional.mse_loss)
    optimizer = torch.optim.SGD(part.parameters())
    while True:
        inputs = [torch.ones(64, 256, device="cuda")] if stage == 0 else []
        schedule.step(*inputs, target=torch.ones(64, 128, device="cuda") if stage == 2 else None)
        optimizer.step()
    """).dry_run("--world-size=192")
    assert "It fits" in result.stdout
    found = job.report()
    assert {it["rank"]: it["mesh"]["pp"] for it in found["files"]} == {0: 0, 64: 1, 128: 2}
    assert {it["steps"] for it in gpus(job).values()} == {3}
    assert "rank 64 (simulated cuda:0, pipeline stage 1)" in result.stdout
    assert found["findings"] == []


def test_stages_that_send_on_while_they_receive_are_no_ring(job):
    result = job.write(f"""{JOIN}
    pairs = [dist.new_group([it, it + 1]) for it in range(size - 1)]
    for batch in range(3):
        x = torch.full((1,), batch, device="cuda")
        rank and dist.recv(x, rank - 1, pairs[rank - 1])
        rank < size - 1 and dist.isend(x + 10, rank + 1, pairs[rank])
    rank < size - 1 and dist.recv(x, rank + 1, pairs[rank])
    rank and dist.send(x, rank - 1, pairs[rank - 1])
    say(x.item())
    """).dry_run("--world-size=4")
    assert said(result) == {rank: [32] for rank in range(4)}


def test_ranks_share_their_store_and_wait_at_a_monitored_barrier(job):
    result = job.write(f"""{JOIN}
    store, on_host = dist.distributed_c10d._get_default_store(), dist.new_group(backend="gloo")
    rank and (time.sleep(0.5), store.set("late", "yes"))
    dist.monitored_barrier(on_host)
    dist.all_gather(parts := list(torch.zeros(size, 1 << 20)), torch.ones(1 << 20), on_host)
    say(store.check(["late"]), parts[-1].min().item())
    """).dry_run("--world-size=8")
    assert said(result) == {0: [True, 1], 1: [True, 1]}


def test_a_ring_starts_no_further_rank(job):
    result = job.write(f"""{JOIN}
    own, received = torch.full((2,), 5, device="cuda"), torch.empty(2, dtype=int, device="cuda")
    send = dist.P2POp(dist.isend, own, (rank + 1) % size)
    for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, received, (rank - 1) % size)]):
        work.wait()
    say(received.tolist())
    """).dry_run("--world-size=64")
    assert said(result) == {0: [[5, 5]], 1: [[5, 5]]}


def test_ranks_that_wait_for_each_other_go_on_and_the_report_says_so(job):
    result = job.write(f"""{JOIN}
    dist.recv(torch.ones(1, device="cuda"), 1 - rank)
    """).dry_run("--world-size=2", timeout=60)
    assert "a real job may hang there" in " ".join(result.stdout.split())


def test_sync_batch_norm_and_a_hook_of_ddp_run(job):
    result = job.write(f"""{JOIN}
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
    model = torch.nn.Sequential(torch.nn.SyncBatchNorm(512), torch.nn.Linear(512, 8192)).cuda()
    model = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    model.register_comm_hook(None, fp16_compress_hook)
    optimizer = torch.optim.SGD(model.parameters())
    while True:
        model(torch.ones(4, 512, device="cuda")).sum().backward()
        optimizer.step()
    """).dry_run("--world-size=4")
    assert (job.gpu()["steps"], job.gpu()["fit"]["fits"]) == (3, True)
    assert "guess" not in result.stdout


def test_accelerate_shuffles_alike_on_all_ranks(job):
    result = job.write("""
        import accelerate
        accelerator = accelerate.Accelerator()
        torch.manual_seed(accelerator.process_index)
        loader = torch.utils.data.DataLoader(torch.arange(32), batch_size=16, shuffle=True)
        (batch,) = accelerator.prepare(loader)
        padded = accelerator.pad_across_processes(batch[: 3 + accelerator.process_index])
        assert len(padded) == 4 and sorted(accelerator.gather(batch).tolist()) == list(range(32))
    """).dry_run("--world-size=2")
    assert "It fits" in result.stdout


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(") ")[2][0] != "Z"


def test_torchrun_plays_several_machines_here_and_no_process_outlives_it(job):
    job.write(f"""{JOIN}
    import subprocess
    daemon = subprocess.Popen(["sleep", "600"], start_new_session=True, env={{"PATH": os.defpath}})
    index = spike(1, "cuda").device.index
    say(size, torch.cuda.device_count(), sys.argv[1:], dist.barrier(), index, daemon.pid)
    """)
    torchrun = [BIN / "torchrun", "--nnodes=128", "--nproc-per-node=8", "--node-rank=5"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:1"]
    result = job.check(0, [MEMGAUGE, "dry-run", "--gpu=h100", "--", *torchrun, "job.py", "--lr=1"])
    ranks = said(result)
    assert {rank: it[:-1] for rank, it in ranks.items()} == {
        rank: [1024, 8, ["--lr=1"], None, rank] for rank in (0, 1)
    }
    assert not any(is_running(it[-1]) for it in ranks.values())
    assert job.gpu()["fit"]["overhead_bytes"] == 1520 * MiB


def test_spawn_starts_the_ranks_that_are_needed_and_all_plain_workers(job):
    result = job.write("""
        import torch.distributed as dist, torch.multiprocessing as mp
        def train(rank, size):
            dist.init_process_group("nccl", "tcp://127.0.0.1:1", rank=rank, world_size=size)
            dist.broadcast_object_list(names := [f"from {rank}"], src=size - 1)
            index = spike(1, f"cuda:{rank}").device.index
            os.write(2, f'[{rank}, "{names[0]}", {index}]\\n'.encode())
        def work(index, queue):
            dist.init_process_group("nccl", "tcp://127.0.0.1:1", rank=index, world_size=4)
            queue.put(index)
        mp.start_processes(train, (6,), nprocs=6, start_method="fork")
        queue = mp.get_context("fork").SimpleQueue()
        mp.start_processes(work, (queue,), nprocs=4, start_method="fork")
        assert sorted(queue.get() for _ in range(4)) == [0, 1, 2, 3]
        mp.start_processes(lambda index: queue.put(index), nprocs=4, start_method="fork")
        assert sorted(queue.get() for _ in range(4)) == [0, 1, 2, 3]
    """).dry_run()
    assert said(result) == {rank: ["from 5", rank] for rank in (0, 1, 5)}
    assert "starts again with --devices 6" in result.stderr


def test_killing_the_command_kills_its_ranks(job):
    job.write(f"{JOIN}\n    say(os.getpid()), time.sleep(600)")
    command = [MEMGAUGE, "dry-run", "--gpu=h100", "--world-size=2", *job._target({}, True)]
    environment = {**os.environ, "TMPDIR": str(job.folder)}
    with subprocess.Popen(command, cwd=job.folder, env=environment, stderr=subprocess.PIPE) as run:
        pids = [json.loads(run.stderr.readline())[1] for _ in range(2)]
        run.kill()
    assert eventually(lambda: not any(map(is_running, pids)))

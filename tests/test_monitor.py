"""The figures of `session.step()`."""

import gc
import os
import time

import memgauge
import pytest
import torch
from support import MiB, inspect
from training import NINE, by_nemos_rule, gigabytes, spike

GiB = 1024 * MiB


def until(session, condition):
    """Takes steps until a reading that is sampled has caught up."""
    deadline = time.monotonic() + 60
    while not condition(metrics := session.step()):
        assert time.monotonic() < deadline, metrics
        time.sleep(0.05)
    return metrics


def test_the_nine_are_pytorchs_by_nemos_rule_and_land_in_the_capture(gpu, tmp_path):
    with memgauge.Session(tmp_path) as session:
        kept = [spike(3, gpu), spike(123, gpu), torch.ones(77, device=gpu)]
        spike(1234, gpu)
        metrics, statistics = session.step(), torch.cuda.memory_stats()
    expected = by_nemos_rule(statistics)
    assert (len(expected), len(kept)) == (9, 3)
    assert expected.items() <= metrics.items()
    stats = inspect(tmp_path)["stats"]
    assert [stats[f"cuda:0/{key}"] for key in NINE] == [[statistics[key]] for key in NINE]


def test_a_step_has_its_own_peak_and_the_runs_is_left_alone(device, tmp_path):
    with memgauge.Session(tmp_path) as session:
        spike(700, device)
        first = session.step()
        spike(100, device)
        second = session.step()
    difference = first["memory/step_peak_requested_mem"] - second["memory/step_peak_requested_mem"]
    assert difference == pytest.approx(600 * MiB / 1e9, abs=2e-5)
    assert second["memory/peak_allocated_mem"] == first["memory/peak_allocated_mem"] > 0.73


def test_headroom_allows_for_what_is_outside_the_allocator_and_for_the_jobs_own_cap(gpu, tmp_path):
    with memgauge.Session(tmp_path) as session:
        kept = spike(1000, gpu)
        metrics, reserved = session.step(), torch.cuda.memory_reserved()
        assert metrics["memory/outside_allocator_mem"] == gigabytes(500 * MiB)
        assert metrics["memory/headroom_mem"] == gigabytes(8 * GiB - 500 * MiB - reserved)
        # Only NVML tells this, and torch tells NVML's name for the device from 2.5 on.
        assert metrics.get("memory/other_processes_mem") == 0 or torch.__version__ < "2.5"

        import ctypes

        runtime, block = ctypes.CDLL(None), ctypes.c_void_p()
        assert runtime.cudaMalloc(ctypes.byref(block), ctypes.c_size_t(GiB)) == 0
        metrics = until(session, lambda it: it["memory/outside_allocator_mem"] > 1)
        runtime.cudaFree(block)
        assert metrics["memory/outside_allocator_mem"] == gigabytes(1524 * MiB)

        if hasattr(torch.cuda, "get_per_process_memory_fraction"):
            torch.cuda.set_per_process_memory_fraction(0.25)
            try:
                until(
                    session, lambda it: it["memory/headroom_mem"] == gigabytes(2 * GiB - reserved)
                )
            finally:
                torch.cuda.set_per_process_memory_fraction(1.0)
    del kept
    assert inspect(tmp_path)["stats"]["cuda:0/outside"][0] == 500 * MiB


def test_without_nvml_the_jobs_own_thread_asks(gpu, tmp_path):
    # C++ stacks take the fallback recorder, beside which NVML is not used.
    with memgauge.Session(tmp_path, stacks="all") as session:
        spike(100, gpu)
        metrics = session.step()
    assert metrics["memory/outside_allocator_mem"] == gigabytes(500 * MiB)
    assert metrics["memory/step_peak_requested_mem"] >= gigabytes(100 * MiB)
    assert "memory/other_processes_mem" not in metrics


def test_a_step_waits_for_no_stream_and_makes_no_context_on_another_gpu(gpu, tmp_path):
    with memgauge.Session(tmp_path) as session:
        spike(1, gpu)
        torch.cuda._sleep(10**12)
        assert "memory/outside_allocator_mem" in session.step()
        assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    assert not torch._C._cuda_hasPrimaryContext(1)


def test_pinned_memory_is_counted(gpu, tmp_path):
    if not hasattr(torch.cuda, "host_memory_stats"):
        pytest.skip("this torch does not count it")
    with memgauge.Session(tmp_path) as session:
        spike(1, gpu)
        before = session.step()["memory/pinned_mem"]
        kept = torch.empty(64 * MiB, dtype=torch.uint8, pin_memory=True)
        after = until(session, lambda it: it["memory/pinned_mem"] > before)["memory/pinned_mem"]
    assert after - before == pytest.approx(kept.nbytes / 1e9, 1e-3)


class Hoarding(torch.utils.data.Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.hoard = getattr(self, "hoard", None) or os.urandom(MiB) * 400
        return index


def test_host_memory_counts_the_loaders_workers_apart(tmp_path):
    def growth(it):
        # The pages that a worker shares with us are split among the three of us.
        together = it["memory/host_workers_mem"] + it["memory/host_process_mem"]
        return together - before["memory/host_process_mem"]

    gc.collect()
    with memgauge.Session(tmp_path) as session:
        before = session.step()
        batches = iter(torch.utils.data.DataLoader(Hoarding(), num_workers=2))
        next(batches), next(batches)
        metrics = until(session, lambda it: growth(it) > 0.75)
        del batches
    assert before["memory/host_workers_mem"] == 0
    assert metrics["memory/host_workers_mem"] > 0.7
    assert growth(metrics) == pytest.approx(0.84, abs=0.4)
    free = metrics["memory/host_limit_mem"] - metrics["memory/host_used_mem"]
    assert 0 < metrics["memory/headroom_mem"] == pytest.approx(free, abs=0.02)
    assert inspect(tmp_path)["stats"]["workers"][-1] == 2


def test_the_collectors_pause_is_the_steps_own(tmp_path):
    gc.disable()
    try:
        with memgauge.Session(tmp_path) as session:
            session.step()
            start = time.perf_counter()
            gc.collect()
            elapsed = (time.perf_counter() - start) * 1000
            pauses = [session.step()["memory/gc_pause_ms"] for _ in range(2)]
    finally:
        gc.enable()
    assert 0 == pauses[1] < pauses[0] <= elapsed


def test_without_a_process_group_the_aggregates_are_this_ranks(device, tmp_path):
    with memgauge.Session(tmp_path, aggregate_every=2) as session:
        spike(5, device)
        first, second = session.step(), session.step()
    assert set(second) == {
        name + suffix for name in first for suffix in ("", "_avg", "_min", "_max", "_max_rank")
    }
    name = "memory/peak_allocated_mem"
    assert second[name] == second[f"{name}_avg"] == second[f"{name}_max"] > 0


def test_a_group_that_refuses_cpu_tensors_is_given_the_devices(gpu, tmp_path, monkeypatch, capfd):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    sent, all_reduce = [], torch.distributed.all_reduce
    monkeypatch.setattr(
        torch.distributed, "all_reduce", lambda it: sent.append(it) or all_reduce(it)
    )
    torch.distributed.init_process_group("cuda:fake", store=FakeStore(), rank=1, world_size=2)
    try:
        with memgauge.Session(tmp_path, aggregate_every=1) as session:
            session.step()
    finally:
        torch.distributed.destroy_process_group()
    assert [(it.device.type, it.dtype) for it in sent] == [("cuda", torch.int64)]
    assert "memgauge" not in capfd.readouterr().err

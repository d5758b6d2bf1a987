"""Recording through torch_npu's interface, with the simulated GPU's real allocator behind it."""

import pytest
from support import MiB, inspect, warnings

# As in torch_npu's source: the bindings are in its own module, and an entry has no time.
TORCH_NPU = """
    import types, memgauge
    torch.cuda.init()
    def snapshot(take=torch.cuda.memory._snapshot):
        taken = take()
        for entry in taken["device_traces"][0]:
            del entry["time_us"]
        return taken
    torch.npu, memory = types.ModuleType("npu"), types.ModuleType("npu_memory")
    vars(torch.npu).update(vars(torch.cuda), memory=memory)
    memory._snapshot = snapshot
    memory._record_memory_history = torch.cuda.memory._record_memory_history
    bindings = types.SimpleNamespace(_npu_isHistoryEnabled=torch._C._cuda_isHistoryEnabled)
    sys.modules.update({
        "npu_memory": memory,
        "torch_npu": types.SimpleNamespace(_C=bindings, __spec__=torch.__spec__),
        "torch_npu.contrib.transfer_to_npu": types.ModuleType("transfer_to_npu"),
    })
"""


@pytest.mark.parametrize("max_entries", [10_000, 25])
def test_a_history_that_the_job_started_is_kept_and_read_once(job, max_entries):
    source = f"""
    torch.npu.memory._record_memory_history(stacks="python", max_entries={max_entries})
    with memgauge.Session("npu") as session:
        for _ in range(6):
            spike(3, "cuda"), spike(3, "cuda"), spike(4, "cuda")
            session.dump()
    print(sum(it["action"] == "alloc" for it in snapshot()["device_traces"][0]))
    """
    result = job.write(TORCH_NPU + source).on_simulated_gpu()
    assert warnings(result) == []
    assert int(result.stdout.split()[0]) >= min(18, max_entries // 4)
    (capture,) = (job.folder / "npu").glob("*.memgauge")
    devices = inspect(capture)["devices"]
    assert devices.keys() - {"cpu"} == {"npu:0"}
    assert [it[2] // MiB for it in devices["npu:0"] if it[0] == "Alloc"] == [3, 3, 4] * 6

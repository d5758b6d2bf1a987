"""The peak by kind, phase and module."""

import gc

import memgauge
import pytest
import torch
from support import cli
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import pytorchs_history, run_out

ROWS, WIDTH = 4096, 256


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.register_buffer("table", torch.ones(999))

    def forward(self, x):
        return self.down(self.up(x).tanh())


def build(device):
    model = nn.Sequential(Block(), Block(), nn.Linear(WIDTH, WIDTH)).to(device)
    return model, torch.optim.AdamW(model.parameters(), foreach=True)


def step(model, optimizer, device, rows, batches=1, ballast=0):
    for _ in range(batches):
        model(torch.ones(rows, WIDTH, device=device)).sum().backward()
    optimizer.step()
    torch.empty(ballast, device=device)
    optimizer.zero_grad()


def groups(path, by, device):
    (peak,) = (it for it in memgauge.load(path).peak(by).devices if it.device_type == device)
    assert sum(it.bytes for it in peak.holders) == peak.peak_requested_bytes
    return {it.name: it.bytes for it in peak.holders}, peak


def own_sums(model, optimizer, device):
    state = (it for each in optimizer.state.values() for it in each.values())
    weights = sum(it.nbytes for it in model.parameters())
    return weights, weights, sum(it.nbytes for it in state if it.device.type == device)


@pytest.mark.parametrize("late", [True, False], ids=["model from before", "model within"])
@pytest.mark.parametrize("batches", [1, 3])
def test_a_captures_kinds_equal_the_sums_over_the_models_own_tensors(
    device, tmp_path, late, batches
):
    gc.collect()
    built = build(device) if late else None
    with memgauge.Session(tmp_path):
        model, optimizer = built or build(device)
        # The peak follows an update that is not among those that are labelled.
        for number in range(1, 8):
            step(model, optimizer, device, 2, batches, ballast=(number == 6) << 26)
    kinds, peak = groups(tmp_path, "kind", device)
    assert (peak.peak_step, peak.kinds_inferred) == (7, False)
    found = tuple(kinds[it] for it in ("parameters", "gradients", "optimizer_state"))
    assert found == own_sums(model, optimizer, device)
    modules, _ = groups(tmp_path, "module", device)
    assert modules["Linear"] >= 4 * (WIDTH + 1) * WIDTH * 4
    assert modules["Block"] >= 4 * sum(it.nbytes for it in model[:2].parameters())


@pytest.mark.parametrize("mapped", [True, False])
def test_parameters_in_a_mapped_file_are_said_to_be_uncounted(tmp_path, mapped):
    gc.collect()
    model = torch.nn.Linear(512, 1024, bias=False)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    with memgauge.Session(tmp_path / "out"):
        model.load_state_dict(torch.load(tmp_path / "model.pt", mmap=mapped), assign=True)
    notes = memgauge.load(tmp_path / "out").report().notes
    assert [it[:22] for it in notes if "mapped" in it] == ["2.00 MiB of parameters"] * mapped


def test_an_oom_in_the_first_step_still_knows_the_parameters(device, tmp_path):
    with pytest.raises(RuntimeError), memgauge.Session(tmp_path):  # noqa: PT012
        model, optimizer = build(device)
        output = model(torch.ones(ROWS, WIDTH, device=device))
        run_out(output.device)
    kinds, _ = groups(tmp_path, "kind", device)
    assert kinds["parameters"] == own_sums(model, optimizer, device)[0]
    assert kinds["activations"] >= 2 * ROWS * 4 * WIDTH * 4


@pytest.mark.parametrize("source", ["capture", "snapshot"])
def test_activations_and_phases_at_a_peak_in_the_backward_pass(gpu, tmp_path, source):
    with (
        memgauge.Session(tmp_path)
        if source == "capture"
        else pytorchs_history(tmp_path / "a.pickle")
    ):
        model, optimizer = build(gpu)
        for _ in range(5):
            step(model, optimizer, gpu, ROWS)
    (kinds, peak), (phases, _) = groups(tmp_path, "kind", gpu), groups(tmp_path, "phase", gpu)
    weights, _, state = own_sums(model, optimizer, gpu)
    hidden, narrow = ROWS * 4 * WIDTH * 4, ROWS * WIDTH * 4
    assert peak.kinds_inferred == (source == "snapshot")
    # From stacks alone, a buffer looks like a parameter.
    assert kinds["parameters"] == weights + 2 * 999 * 4 * peak.kinds_inferred
    assert kinds["optimizer_state"] == phases["optimizer"] == state
    assert kinds["activations"] == pytest.approx(2 * hidden + 2 * narrow, abs=8)
    assert kinds["temporaries"] >= 2 * hidden
    # The peak comes between the gradient of a weight and that of its bias.
    assert kinds["gradients"] == sum(
        it.nbytes for it in [*model[2].parameters(), model[1].down.weight]
    )
    assert phases["forward"] >= 2 * hidden + narrow
    assert phases["backward"] >= 2 * hidden
    text = cli("peak", "--by", "kind", tmp_path).stdout
    assert ("optimizer state" in text, "inferred" in text) == (True, source == "snapshot")


def test_ddps_buckets_are_communication_and_batches_are_data(tmp_path):
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        with memgauge.Session(tmp_path):
            model, optimizer = build("cpu")
            wrapped = nn.parallel.DistributedDataParallel(model)
            for batch in torch.utils.data.DataLoader(torch.ones(3 * ROWS, WIDTH), ROWS):
                wrapped(batch).sum().backward()
                optimizer.step()
    finally:
        torch.distributed.destroy_process_group()
    assert groups(tmp_path, "kind", "cpu")[0]["communication"] == pytest.approx(
        own_sums(model, optimizer, "cpu")[0], abs=999
    )
    assert groups(tmp_path, "phase", "cpu")[0]["data"] == ROWS * WIDTH * 4


@pytest.mark.parametrize("reentrant", [True, False])
def test_what_a_checkpoint_recomputes_is_activations(device, tmp_path, reentrant):
    model, optimizer = build(device)
    with memgauge.Session(tmp_path):
        for _ in range(3):
            inputs = torch.ones(ROWS, WIDTH, device=device, requires_grad=True)
            checkpoint(model, inputs, use_reentrant=reentrant).sum().backward()
            optimizer.step()
    assert groups(tmp_path, "kind", device)[0]["activations"] >= 2 * ROWS * 4 * WIDTH * 4

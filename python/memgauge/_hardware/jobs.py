"""Small jobs that each use the GPU in another way. None needs more than 2 GiB."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

_WIDTH = 512


def transformer(layers: int) -> nn.Module:
    blocks = (nn.TransformerEncoderLayer(_WIDTH, 8, batch_first=True) for _ in range(layers))
    return nn.Sequential(nn.Embedding(8000, _WIDTH), *blocks, nn.Linear(_WIDTH, 8000)).cuda()


def language_loss(
    model: Callable[[torch.Tensor], torch.Tensor], batch: int = 8, length: int = 256
) -> torch.Tensor:
    tokens = torch.randint(8000, (batch, length), device="cuda")
    # A GPU before Ampere has no bfloat16.
    with torch.autocast("cuda", torch.float16):
        return functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())


def training_step(model: nn.Module, loss: Callable[[], torch.Tensor]) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def step() -> None:
        torch.autograd.backward(loss())
        optimizer.step()
        optimizer.zero_grad()

    return step


def _train(model: nn.Module, loss: Callable[[], torch.Tensor]) -> None:
    step = training_step(model, loss)
    for _ in range(3):
        step()


def _perceptron() -> nn.Module:
    return nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)).cuda()


def eager() -> None:
    model = transformer(4)
    _train(model, lambda: language_loss(model))


def compiled() -> None:
    model = _perceptron()
    loss = torch.compile(lambda batch: model(batch).softmax(-1).square().sum())
    _train(model, lambda: loss(torch.randn(8192, 1024, device="cuda")))


def convolutions() -> None:
    model = nn.Sequential()
    for before, after, stride in ((3, 64, 2), (64, 64, 1), (64, 128, 2), (128, 128, 1)):
        model.extend([nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()])
    _train(model.cuda(), lambda: model(torch.randn(32, 3, 224, 224, device="cuda")).mean())


def attention() -> None:
    """Runs each kernel of attention that the GPU has, with the simple one as its fallback."""
    model = nn.Linear(1024, 3 * 1024, device="cuda", dtype=torch.float16)
    kernels = (
        SDPBackend.FLASH_ATTENTION,
        SDPBackend.EFFICIENT_ATTENTION,
        SDPBackend.CUDNN_ATTENTION,
    )

    def loss() -> torch.Tensor:
        hidden = torch.randn(8, 512, 1024, device="cuda", dtype=torch.float16)
        for kernel in kernels:
            queries, keys, values = model(hidden).view(8, 512, 3, 8, 128).permute(2, 0, 3, 1, 4)
            with sdpa_kernel([kernel, SDPBackend.MATH]):
                heads = functional.scaled_dot_product_attention(
                    queries, keys, values, is_causal=True
                )
            hidden = heads.transpose(1, 2).flatten(2)
        return hidden.mean()

    _train(model, loss)


def side_stream() -> None:
    model, stream = _perceptron(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
    host = torch.zeros(8192, 1024).pin_memory()

    def loss() -> torch.Tensor:
        with torch.cuda.stream(stream):
            batch = host.cuda(non_blocking=True)
        # Without this wait, the peak would depend on how far the GPU is behind.
        torch.cuda.synchronize()
        batch.record_stream(torch.cuda.current_stream())
        result: torch.Tensor = model(batch).mean()
        return result

    _train(model, loss)


def cuda_graph() -> None:
    model, batch = _perceptron(), torch.randn(8192, 1024, device="cuda")
    graphed: Any = torch.cuda.make_graphed_callables(model, (batch,))
    _train(model, lambda: graphed(batch).mean())


def oom() -> None:
    """Runs into a cap of 1 GiB, so that other users of the GPU lose nothing, and recovers."""
    capacity = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((1 << 30) / capacity)
    model, kept = _perceptron(), []
    with contextlib.suppress(torch.cuda.OutOfMemoryError):
        for rows in range(1024, 1 << 15, 1024):
            kept.append(model(torch.randn(rows, 1024, device="cuda")))
    kept.clear()
    _train(model, lambda: model(torch.randn(4096, 1024, device="cuda")).mean())


def nccl() -> None:
    torch.distributed.init_process_group("nccl")
    model = nn.parallel.DistributedDataParallel(transformer(2))
    _train(model, lambda: language_loss(model))
    torch.distributed.destroy_process_group()

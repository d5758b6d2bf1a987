"""Trains a small model on the simulated GPU with PyTorch's own history on, and saves that."""

import json
import sys

import torch
from torch import nn


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=8000, num_hidden_layers=2, use_cache=False, **sizes)
    model = LlamaForCausalLM(config).to("cuda", torch.bfloat16).train()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    tokens = torch.zeros(2, 256, dtype=torch.long, device="cuda")
    return model, lambda: model(tokens, labels=tokens).loss


def fsdp2():
    from torch.distributed._composable.fsdp import fully_shard

    torch.distributed.init_process_group("nccl")
    torch.cuda.set_device(torch.distributed.get_rank())
    model = nn.Sequential(*(nn.TransformerEncoderLayer(512, 4) for _ in range(3))).cuda()
    for module in (*model, model):
        fully_shard(module)
    return model, lambda: model(torch.ones(64, 2, 512, device="cuda")).sum()


torch.cuda.memory._record_memory_history(stacks="python", context="alloc")
model, loss = {"llama": llama, "fsdp2": fsdp2}[sys.argv[1]]()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    loss().backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.cuda.empty_cache()

statistics = torch.cuda.memory_stats()
peaks = [statistics[f"{name}_bytes.all.peak"] for name in ("requested", "reserved")]
trace = torch.cuda.memory._snapshot()["device_traces"][torch.cuda.current_device()]
with open("history.json", "w") as file:
    json.dump({"peaks": peaks, "trace": trace}, file)

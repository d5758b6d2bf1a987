"""A training job with every mistake that `advise` can cure. It takes each cure as an argument.

job.py MODEL [NAME[=VALUE]]...
"""

import contextlib
import json
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

MODEL = sys.argv[1]
OPTIONS = dict((*word.split("=", 1), "1")[:2] for word in sys.argv[2:])
VOCABULARY, CLASSES = 32000, 1000
LENGTH, SIDE = int(OPTIONS.get("length", 1024)), int(OPTIONS.get("side", 224))


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, True) + 1e-6)).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, width, is_causal):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, not is_causal) for _ in range(4))
        self.is_causal = is_causal

    def forward(self, x):
        q, k, v = (it(x).unflatten(-1, (-1, 64)).transpose(1, 2) for it in (self.q, self.k, self.v))
        if "explicit" in OPTIONS and "fused_attention" not in OPTIONS:
            mixed = (q @ k.mT / 8).softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)
        return self.o(mixed.transpose(1, 2).flatten(2))


class DecoderLayer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = RMSNorm(width), RMSNorm(width)
        self.attention = Attention(width, True)
        self.gate, self.up = (nn.Linear(width, 3 * width, False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, False)

    def forward(self, x):
        x = x + self.attention(self.first(x))
        normed = self.second(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self, width=1024):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.layers = nn.Sequential(*(DecoderLayer(width) for _ in range(8)))
        self.norm, self.head = RMSNorm(width), nn.Linear(width, VOCABULARY, False)

    def forward(self, tokens):
        return self.head(self.norm(self.layers(self.embedding(tokens))))


class EncoderLayer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = Attention(width, False)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))


class ViT(nn.Module):
    def __init__(self, width=768):
        super().__init__()
        self.patches = nn.Conv2d(3, width, 16, 16)
        self.positions = nn.Parameter(torch.zeros(1, 196, width))
        self.layers = nn.Sequential(*(EncoderLayer(width) for _ in range(8)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, CLASSES)

    def forward(self, images):
        x = self.patches(images).flatten(2).transpose(1, 2) + self.positions
        return self.head(self.norm(self.layers(x)).mean(1))


def convolution(before, after, size, stride=1):
    return nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after)


class Bottleneck(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        inner, stride = after // 4, 2 if after == 2 * before else 1
        self.body = nn.Sequential(
            *(*convolution(before, inner, 1), nn.ReLU(True)),
            *(*convolution(inner, inner, 3, stride), nn.ReLU(True)),
            *convolution(inner, after, 1),
        )
        self.skip = nn.Sequential(*convolution(before, after, 1, stride) if before != after else ())

    def forward(self, x):
        out = self.body(x)
        out += self.skip(x)
        return out.relu_()


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        widths = [64, 256, 256, 512, 512, 1024, 1024, 1024, 2048, 2048]
        self.stem = nn.Sequential(*convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
        self.layers = nn.Sequential(*map(Bottleneck, widths, widths[1:]))
        self.head = nn.Linear(2048, CLASSES)

    def forward(self, images):
        return self.head(self.layers(self.stem(images)).mean((2, 3)))


class Flat(nn.Module):
    """Its layers are not grouped into blocks."""

    def __init__(self):
        super().__init__()
        pairs = ((*convolution(64 if row else 3, 64, 3), nn.GELU()) for row in range(12))
        self.layers = nn.Sequential(*(layer for pair in pairs for layer in pair))
        self.head = nn.Linear(64, CLASSES)

    def forward(self, images):
        if "segments" in OPTIONS:
            x = checkpoint_sequential(self.layers, int(OPTIONS["segments"]), images, False)
        else:
            x = self.layers(images)
        return self.head(x.mean((2, 3)))


def from_transformers():
    import transformers as hf

    sizes = {"hidden_size": 1024, "num_hidden_layers": 8, "num_attention_heads": 16}
    if MODEL == "hf_llama":
        config = hf.LlamaConfig(**sizes, intermediate_size=2816, num_key_value_heads=4)
        return hf.LlamaForCausalLM(config)
    if MODEL == "hf_vit":
        return hf.ViTForImageClassification(hf.ViTConfig(num_labels=CLASSES))
    return hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=CLASSES))


def build():
    own = {"llama": Llama, "vit": ViT, "cnn": ResNet, "flat": Flat}.get(MODEL, from_transformers)
    with torch.device("cuda"):
        return own().to(getattr(torch, OPTIONS.get("dtype", "float32")))


def make_batch(size):
    if "llama" in MODEL:
        tokens = torch.zeros(size, LENGTH, dtype=torch.long, device="cuda")
        return tokens, tokens
    images = torch.empty(size, 3, SIDE, SIDE, dtype=next(model.parameters()).dtype, device="cuda")
    return images, torch.zeros(size, dtype=torch.long, device="cuda")


def predict(inputs):
    output = model(inputs)
    return getattr(output, "logits", output)


def loss_of(logits, targets):
    return F.cross_entropy(logits.float().flatten(0, -2), targets.flatten())


def chunked_loss(tokens, targets):
    if MODEL == "llama":
        hidden, head = model.norm(model.layers(model.embedding(tokens))), model.head
    else:
        hidden, head = model.model(tokens).last_hidden_state, model.lm_head
    chunks = int(OPTIONS["chunk_loss"])
    pairs = zip(hidden.flatten(0, 1).chunk(chunks), targets.flatten().chunk(chunks), strict=True)
    part = lambda x, y: loss_of(head(x), y)  # noqa: E731
    return sum(checkpoint(part, *pair, use_reentrant=False) for pair in pairs) / chunks


def make_optimizer():
    if "optimizer_8bit" in OPTIONS:
        import bitsandbytes

        return bitsandbytes.optim.AdamW8bit(model.parameters())
    if "rmsprop" in OPTIONS:
        return torch.optim.RMSprop(model.parameters(), foreach="fused_optimizer" not in OPTIONS)
    return torch.optim.AdamW(model.parameters(), fused="fused_optimizer" in OPTIONS or None)


def autocast():
    return torch.autocast("cuda", torch.bfloat16, enabled="autocast" in OPTIONS)


def evaluate():
    model.eval()
    with torch.no_grad() if "no_grad" in OPTIONS else contextlib.nullcontext(), autocast():
        for _ in range(3):
            inputs, targets = make_batch(int(OPTIONS["evaluate"]))
            loss = loss_of(predict(inputs), targets)
            loss.item()
    model.train()


if "allocator" in OPTIONS:
    torch.cuda.memory._set_allocator_settings(OPTIONS["allocator"])
model = build()
for path in json.loads(OPTIONS.get("checkpoint", "[]")):
    layer = model.get_submodule(path)
    layer.forward = lambda *args, run=layer.forward, **keywords: checkpoint(
        run, *args, use_reentrant=False, **keywords
    )
    if MODEL == "hf_llama":
        model.config.use_cache = False
if "shard" in OPTIONS or "ddp" in OPTIONS:
    torch.distributed.init_process_group("nccl")
if "shard" in OPTIONS:
    from torch.distributed.fsdp import fully_shard

    for path in json.loads(OPTIONS["shard"]):
        fully_shard(model.get_submodule(path))
    fully_shard(model)
elif "ddp" in OPTIONS:
    model = nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view="bucket_view" in OPTIONS
    )
if "resume" in OPTIONS:
    torch.save(model.state_dict(), "weights.pt")
    saved = torch.load("weights.pt")
    model.load_state_dict(saved)
    if "release" in OPTIONS:
        del saved
optimizer = make_optimizer()
mistake = None if "release" in OPTIONS else OPTIONS.get("keeps")

for _ in range(3):
    for part in range(int(OPTIONS.get("accumulate", 1))):
        inputs, targets = make_batch(int(OPTIONS["batch"]))
        with autocast():
            if "chunk_loss" in OPTIONS:
                loss = chunked_loss(inputs, targets)
            elif OPTIONS.get("keeps") == "outputs":
                logits = predict(inputs)
                loss = loss_of(logits, targets)
            else:
                loss = loss_of(predict(inputs), targets)
        if mistake == "gradients" and part == 0:
            optimizer.zero_grad()
        if mistake is None:
            logits = None
        loss.backward()
    optimizer.step()
    if mistake != "gradients":
        optimizer.zero_grad(set_to_none=mistake != "zeros")
    if "evaluate" in OPTIONS:
        evaluate()

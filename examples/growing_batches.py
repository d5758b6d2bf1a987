"""A transformer whose sequences grow until it runs out of memory, for `memgauge dry-run`.

memgauge dry-run --gpu rtx4090 --steps 50 examples/growing_batches.py
"""

import torch
from torch import nn
from torch.nn import functional as F

WIDTH, WORDS = 2048, 32_000


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.norm(x))
        q, k, v = qkv.unflatten(2, (3, 16, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        hidden = F.gelu(self.up(x))
        return x + self.down(hidden)


def loss_of(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())


torch.set_default_device("cuda")
blocks = [Block() for _ in range(6)]
model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for length in range(1200, 9000, 170):
    loss_of(model, torch.randint(WORDS, (4, length))).backward()
    optimizer.step()
    optimizer.zero_grad()

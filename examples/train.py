"""Trains a small character-level transformer on the CPU, in about half a minute.

Its text is the part of the language reference that ships with Python, so nothing is downloaded.
It knows nothing of memgauge:

    memgauge run examples/train.py
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x)
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x))
        hidden = self.up(self.norm2(x))
        return x + self.down(F.gelu(hidden))


class Transformer(nn.Module):
    def __init__(self, vocabulary: int, context: int, width: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads=4) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions.weight[: tokens.size(1)]
        return self.head(self.blocks(x))


@torch.no_grad()
def continue_text(model: Transformer, tokens: Tensor, count: int, context: int) -> Tensor:
    for _ in range(count):
        odds = (model(tokens[None, -context:])[0, -1] / 0.6).softmax(-1)
        tokens = torch.cat([tokens, torch.multinomial(odds, 1)])
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--context", type=int, default=64)
    args = parser.parse_args()

    text = " ".join(" ".join(topics.values()).split())
    alphabet = sorted(set(text))
    numbers = {letter: number for number, letter in enumerate(alphabet)}
    data = torch.tensor([numbers[letter] for letter in text])

    torch.manual_seed(0)
    model = Transformer(len(alphabet), args.context, width=128, layers=3)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(1, args.steps + 1):
        starts = torch.randint(len(data) - args.context, (args.batch, 1))
        batch = data[starts + torch.arange(args.context + 1)]
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 1 or step % 100 == 0 or step == args.steps:
            print(f"step {step:4}  loss {loss.item()}", flush=True)

    prompt = torch.tensor([numbers[letter] for letter in "The "])
    print("".join(alphabet[number] for number in continue_text(model, prompt, 90, args.context)))


if __name__ == "__main__":
    main()

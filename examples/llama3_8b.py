"""Fine-tunes a model of Llama-3-8B's shape, with random weights and tokens. It needs a large GPU.

Ask whether it fits without one:

    memgauge dry-run --gpu h100 examples/llama3_8b.py --tokens 2048
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

LLAMA_3_8B = LlamaConfig(
    vocab_size=128_256,
    hidden_size=4096,
    intermediate_size=14_336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=2048)
    args = parser.parse_args()

    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(LLAMA_3_8B, dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    for _ in range(1000):
        tokens = torch.randint(LLAMA_3_8B.vocab_size, (1, args.tokens), device="cuda")
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained("llama-tuned")


if __name__ == "__main__":
    main()

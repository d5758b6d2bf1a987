"""A loop that keeps each loss with its graph, for `memgauge run` and `memgauge leaks`."""

import torch

model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh())
optimizer = torch.optim.SGD(model.parameters())
losses = []
for _ in range(12):
    model(torch.randn(64, 256)).sum().backward()
    optimizer.step()
    losses.append(model(torch.randn(1024, 256)).mean())

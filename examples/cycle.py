"""A loop that leaves a tensor in a reference cycle in each step, for `memgauge run`."""

import gc

import torch


class Probe:
    def __init__(self, hidden: torch.Tensor) -> None:
        self.hidden, self.callback = hidden, self.report

    def report(self) -> None:
        print(self.hidden.mean())


optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
gc.disable()
for step in range(1, 41):
    Probe(torch.ones(2048, 1024))
    optimizer.step()
    if step % 10 == 0:
        gc.collect()

"""Recorded stacks against `sys._getframe()`. `make test-pythons` runs this on each Python."""

import asyncio
import concurrent.futures
import contextlib
import functools
import itertools
import sys
import threading

import memgauge
import pytest
import torch
from support import inspect


class Probe:
    """Allocates tensors of distinct sizes, and notes the stack that Python sees for each."""

    def __init__(self):
        self.expected = {}
        self.sizes = itertools.count(100_000)

    def __call__(self, *_):
        size = next(self.sizes)
        self.expected[size], _ = walk(sys._getframe()), torch.empty(size, dtype=torch.uint8)


def walk(frame):
    stack = []
    while frame is not None:
        stack.append([frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno or 0])
        frame = frame.f_back
    return stack


def plain_and_wrapped_calls(probe):
    probe()
    functools.partial(probe, 1)()
    sorted([1], key=probe)
    (lambda: [probe() for _ in range(2)])()
    (
        probe,
        probe(
            probe(),
        ),
    )


def generators_and_coroutines(probe):
    def inner():
        probe()
        try:
            yield
        finally:
            probe()

    def outer():
        yield from inner()

    list(outer())
    started = outer()
    next(started)
    with contextlib.suppress(KeyError):
        started.throw(KeyError())

    async def leaf():
        await asyncio.sleep(0)
        probe()

    async def root():
        await asyncio.gather(leaf(), leaf())

    asyncio.run(root())


def code_that_the_interpreter_has_specialised(probe):
    class Thing:
        def __init__(self):
            probe()

        def __getitem__(self, key):
            probe()

        @property
        def value(self):
            probe()

    for _ in range(150):
        thing = Thing()
        _ = thing[0], thing.value


def handlers_and_destructors(probe):
    class Doomed:
        def __del__(self):
            probe()

    try:
        raise ValueError(Doomed())
    except ValueError:
        probe()
    with contextlib.ExitStack() as stack:
        stack.callback(probe)


def deep_recursion(probe, depth=500):
    return deep_recursion(probe, depth - 1) if depth else probe()


def threads(probe):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda depth: deep_recursion(probe, depth), range(100)))
    local = threading.local()

    class Doomed:
        def __del__(self):
            probe()

    dying = threading.Thread(target=lambda: setattr(local, "value", Doomed()))
    dying.start()
    dying.join()


def code_that_dies_and_leaves_its_address_to_other_code(probe):
    for number in range(300):
        source = "\n" * (number % 7) + f"def f{number % 5}(): probe()\nf{number % 5}()"
        scope = {"probe": probe}
        exec(compile(source, f"made{number}.py", "exec"), scope)
        scope.clear()


def odd_names_and_far_lines(probe):
    class Name(str):
        pass

    for file in ("größe.py", "模型.py", "🙂.py", Name("subclass.py"), ""):
        code = compile("x = 1" + "\n" * 70_000 + "def é(): probe()\né()", "", "exec")
        exec(code.replace(co_filename=file), {"probe": probe})


def backward_and_hooks(probe):
    class Noted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            probe()
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            probe()
            return gradient

    layer = torch.nn.Linear(2, 2)
    layer.register_forward_hook(probe)
    Noted.apply(layer(torch.ones(2))).sum().backward()


def under_a_tracer(probe):
    before = sys.gettrace()
    sys.settrace(tracer := lambda *_: tracer)
    try:
        plain_and_wrapped_calls(probe)
    finally:
        sys.settrace(before)


@pytest.mark.parametrize(
    "scenario",
    [
        plain_and_wrapped_calls,
        generators_and_coroutines,
        code_that_the_interpreter_has_specialised,
        handlers_and_destructors,
        deep_recursion,
        threads,
        code_that_dies_and_leaves_its_address_to_other_code,
        odd_names_and_far_lines,
        backward_and_hooks,
        under_a_tracer,
    ],
)
def test_recorded_stacks_equal_pythons_own(tmp_path, scenario):
    probe = Probe()
    with memgauge.Session(tmp_path):
        scenario(probe)
    trace = inspect(tmp_path)
    allocations = (event for event in trace["devices"]["cpu"] if event[0] == "Alloc")
    recorded = {
        size: trace["stacks"][stack] for _, _, size, _, stack in allocations if size >= 100_000
    }
    for stack in recorded.values():
        stack[:] = (frame for frame in stack if frame[0] != "<autograd>")
    assert len(recorded) > 0
    assert recorded == probe.expected

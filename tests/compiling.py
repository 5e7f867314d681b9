"""torch.compile for tests. A module that uses it imports `fresh_compiler`."""

import functools

import pytest
import torch

compiled = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # The caches do not see changes to an operator's Python code. The judges keep their graphs.
    with (
        torch._functorch.config.patch(enable_autograd_cache=False, donated_buffer=False),
        torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1),
    ):
        yield

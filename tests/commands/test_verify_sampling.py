"""Which launches `verify` may cut short under the interpreter."""

import pytest
from own_family import Own

from kernfit.harness import running

DECLARATIONS = 'Size("n", "", samples=(20,)), Input("x", "n"), Output("y", "n")'
KERNELS = """
@triton.jit
def put():
    store(halves[HALF, tl.program_id(0)], load(x[tl.program_id(0)]))

@triton.jit
def add():
    i = tl.program_id(0)
    store(y[i], load(halves[0, i]) + load(halves[1, n - 1 - i]) + load(halves[1, (i + 1) % n]))

def launch():
    halves, HALF = scratch(2, n), 0
    put[n]()
    put[n](name="put_again", HALF=1)
    add[n]()
"""
REFERENCE = "def reference(x):\n    return x + x.flip(0) + x.roll(-1)\n"


@pytest.mark.host
def test_the_second_launch_that_fills_a_buffer_runs_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "WHOLE", 10)
    assert Own(tmp_path, DECLARATIONS, KERNELS, REFERENCE).problems() == []

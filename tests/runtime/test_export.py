"""`torch.export`, `torch.jit.trace`, and tensor subclasses."""

import io

import pytest
import torch
from conftest import DEVICE
from torch.export import Dim
from torch.utils._pytree import tree_map
from torch_calls import CALLS, assert_same, flat, normal, outcome

from kernfit import ops
from kernfit.nn import S4D, SKLinear


class Calling(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, tensors):
        return flat(self.call(*tensors))


def sized(call, batch, length):
    """The call's tensors, with this batch where they have one."""
    tensors = call.tensors(length)
    packed = not tensors[-1].is_floating_point() and not tensors[-1].is_complex()
    return [
        (
            it.repeat(batch, *[1] * (it.ndim - 1))
            if len(it) == 1 and it.ndim > 2 and not packed
            else it
        )
        for it in tensors
    ]


def reloaded(module, example, other, dims, strict=False):
    """Exported with the sizes open in which the two calls differ, saved and loaded."""
    pairs = [
        zip(a.shape, b.shape, strict=True) for a, b in zip(example, other, strict=True)
    ]
    shapes = [{at: dims[a] for at, (a, b) in enumerate(it) if a != b} for it in pairs]
    nested = isinstance(module, Calling)
    program = torch.export.export(
        module,
        (example,) if nested else tuple(example),
        dynamic_shapes=(shapes,) if nested else shapes,
        strict=strict,
    )
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(file).module()


DIMS = {2: Dim("batch"), 21: Dim("length")}


@pytest.mark.parametrize("name", CALLS)
def test_one_program_serves_every_batch_and_length(name):
    module = Calling(CALLS[name])
    example, other = sized(CALLS[name], 2, 21), sized(CALLS[name], 3, 10)
    assert_same(reloaded(module, example, other, DIMS)(other), module(other))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "build, shape",
    [
        (lambda: SKLinear(4, 3, 1, 2), lambda batch, length: (batch, length, 4)),
        (lambda: S4D(4, 4), lambda batch, length: (batch, 4, length)),
    ],
    ids=["SKLinear", "S4D"],
)
def test_a_layer(build, shape, strict):
    layer = build().to(DEVICE)
    example, other = normal(*shape(2, 21)), normal(*shape(3, 10))
    program = reloaded(layer, [example], [other], DIMS, strict)
    for x in (other, other[:1], normal(*shape(2, 1))):
        assert_same([program(x)], [layer(x)])


def test_a_norm_of_heads():
    module = Calling(ops.gated_rms_norm)
    example, other = list(normal(2, 2, 21, 4, 6)), list(normal(2, 3, 10, 4, 6))
    assert_same(reloaded(module, example, other, DIMS)(other), module(other))


def test_a_state_changes_in_place():
    def step(x, weight, state):
        return ops.causal_conv1d(x, weight, state=state)

    example = [normal(2, 21, 6), normal(6, 4), normal(2, 6, 4)]
    other = [normal(3, 10, 6), example[1], normal(3, 6, 4)]
    copies = [it.clone() for it in other]
    y = reloaded(Calling(step), example, other, DIMS)(other)
    assert_same([*y, *other], [*flat(step(*copies)), *copies])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CALLS)
def test_tracing_points_to_export(name):
    with pytest.raises(RuntimeError, match="cannot record .*; use torch.export"):
        torch.jit.trace(Calling(CALLS[name]), (CALLS[name].tensors(),))


class Tagged(torch.Tensor):
    """Has its own memory."""


class Boxed(torch.Tensor):
    """Has none, and passes every operation on to what it holds."""

    def __new__(cls, held):
        outline = dict(strides=held.stride(), dtype=held.dtype, device=held.device)
        box = torch.Tensor._make_wrapper_subclass(cls, held.shape, **outline)
        box.held = held
        return box

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        args, kwargs = tree_map(
            lambda it: getattr(it, "held", it), (args, kwargs or {})
        )
        results = function(*args, **kwargs)
        return tree_map(lambda it: cls(it) if torch.is_tensor(it) else it, results)


class Refusing(Boxed):
    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        return NotImplemented


@pytest.mark.parametrize("name", ["mul_sum", "causal_conv1d", "gated_attention"])
@pytest.mark.parametrize("wrap", [Boxed, lambda it: it.as_subclass(Tagged)])
def test_a_subclass_gives_the_plain_results(name, wrap):
    tensors = CALLS[name].tensors(5)
    wanted = outcome(CALLS[name], tensors)  # which leaves a launcher for such a call
    found = outcome(CALLS[name], [wrap(it) for it in tensors])
    plain = [getattr(it, "held", it).as_subclass(torch.Tensor) for it in found]
    assert_same(plain, wanted)


def test_a_subclass_that_knows_no_operation_is_named():
    x = normal(2, 3, 4)
    ops.mul_sum(x, x)
    with pytest.raises(TypeError, match="(?s)mul_sum.*Refusing"):
        ops.mul_sum(Refusing(x), x)


class Forwarding(Boxed):
    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        if function.namespace == "aten":
            return super().__torch_dispatch__(function, types, args, kwargs)
        with torch._C._DisableTorchDispatch():
            return function(*args, **kwargs or {})


def test_a_subclass_that_passes_itself_on_reaches_no_launch():
    x = normal(2, 3, 4)
    ops.mul_sum(x, x.clone())
    with pytest.raises(TypeError, match="a Forwarding has no memory of its own"):
        ops.mul_sum(Forwarding(x), x)


def test_explain_runs_nothing_for_a_subclass():
    x, weight, state = normal(1, 2, 6), normal(6, 4), normal(1, 6, 4)
    before = state.clone()
    found = ops.explain("causal_conv1d", Boxed(x), weight, state=state)
    assert found.variant == "generic" and torch.equal(state, before)


def test_a_gradient_without_memory_is_refused():
    x = normal(2, 3, 4).requires_grad_()
    with pytest.raises(TypeError, match="a gradient is a Boxed; expected a plain"):
        ops.mul_sum(x, x).backward(Boxed(normal(2, 4)))


def test_fake_tensors_give_shapes():
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(2, 3, 4, device=DEVICE)
        assert ops.mul_sum(x, x).shape == (2, 4)

"""A model stays within its blocks, and its weights hold only what it was given."""

import numpy as np
import pytest
from fences import fence_blocks
from onnx_models import agree, checked, normal, parsed

import hlprims as hp
import hlprims.onnx
from hlprims.engine.assembler import Code
from hlprims.engine.program import Block
from hlprims.graph import ops
from hlprims.graph.executable import Resources
from hlprims.graph.ir import Graph, Value
from hlprims.graph.lowering import Jobs, lower


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("addend", ["x", "table"])
def test_a_residual_product_that_is_joined(axis, addend, monkeypatch):
    fence_blocks(monkeypatch)
    body = f"p = MatMul(x, w)  s = Add(p, {addend})  j = Concat<axis = {axis}>(x, s)  y = Tanh(j)"
    weights = {"w": normal(32, 32) / 6, "table": normal(2, 40, 32, seed=1)}
    checked(parsed("(float[2, 40, 32] x) => (float[A, B, C] y)", body, **weights))


def test_a_plan_refuses_an_operand_that_overruns_its_block():
    x = Value((4, 8), "float32")
    program = lower(Graph([x], [ops.unary("relu", x)]), Jobs())
    program.steps[0].operands[-1].block.nbytes -= 1
    with pytest.raises(AssertionError, match="does not fit its block"):
        Code(program, None)


def test_two_builds_give_the_same_weights(tmp_path):
    body = "p = MatMul(x, w)  s = Add(p, table)  y = Concat<axis = 1>(x, s)"
    weights = {"w": normal(8, 8), "table": normal(50, 8)}
    model, files = parsed("(float[50, 8] x) => (float[50, 16] y)", body, **weights), []
    for filler in (1, 2):
        compiled = hlprims.onnx.compile(model)
        freed = [np.full(size, filler, np.uint8) for size in range(3000, 4000, 16)]
        del freed
        folder = hp.build(compiled, tmp_path / str(filler), name="net", targets=["sse41"])
        files.append((folder / "share/net/weights.bin").read_bytes())
    assert files[0] == files[1]
    stored = np.frombuffer(files[0], np.float32, offset=64)
    assert {*stored} - {0} == {*weights["w"].flat, *weights["table"].flat}


@pytest.mark.parametrize(
    ("shape", "axes", "steps"),
    [((3, 7), [1], [2]), ((2, 7, 5), [1], [3]), ((2, 3, 5, 7), [2, 3], [2, 2])],
)
@pytest.mark.parametrize("after", ["Identity", "Tanh"])
def test_a_slice_whose_last_step_overhangs(shape, axes, steps, after, monkeypatch):
    fence_blocks(monkeypatch)
    signature = f"(float{list(shape)} x) => (float[{', '.join('ABCD'[: len(shape)])}] y)"
    body = f"s = Slice(x, starts, ends, axes, steps)  y = {after}(s)"
    ends = {"starts": [0] * len(axes), "ends": [99] * len(axes)}
    checked(parsed(signature, body, axes=axes, steps=steps, **ends))


def test_a_stepped_slice_of_any_size():
    body = "y = Slice(x, zero, end, one, two)"
    model = parsed("(float[A, B] x) => (float[A, C] y)", body, zero=[0], end=[99], one=[1], two=[2])
    compiled = hlprims.onnx.compile(model)
    for shape in (3, 7), (3, 8), (4, 41), (1, 5):
        agree(compiled, model, x=normal(*shape))


def test_a_copy_that_no_kernel_can_make_is_refused():
    x = Value((3, 2**30), "uint8")
    with pytest.raises(ValueError, match="no kernel copies"):
        lower(Graph([x], [ops.cut(x, 1, slice(2))]), Jobs())


def test_constants_lie_in_the_order_of_their_use_and_equal_ones_once():
    first, second = np.arange(20, dtype=np.float32), np.ones(5, np.float32)
    blocks = [Block(data.nbytes, data=data) for data in (first, first.copy(), second)]
    resources = Resources()
    held = list(resources.packed(blocks).values())
    assert [each.ctypes.data - held[0].ctypes.data for each in held] == [0, 0, 128]
    assert [each.tobytes() for each in held] == [first.tobytes()] * 2 + [second.tobytes()]
    assert resources.packed(blocks[2:])[blocks[2]] is held[2]


def test_an_output_is_reused_only_once_no_view_of_it_is_left():
    compiled = hlprims.onnx.compile(parsed("(float[N] x) => (float[N] y)", "y = Neg(x)"))

    def run(value):
        return compiled.run({"x": np.full(1 << 15, -value, np.float32)})[0]

    view, exported = run(1)[5:][::2], memoryview(run(2))
    third = run(3)
    address = third.ctypes.data
    assert (set(view), set(exported), set(third)) == ({1}, {2}, {3})
    del third
    assert run(4).ctypes.data == address

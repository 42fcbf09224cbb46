"""Sequences, optionals and Scan."""

import pickle

import numpy as np
import pytest
from onnx_models import normal, parsed, reference
from support import BEST

import hlprims as hp
import hlprims.onnx
from hlprims.engine.program import Call, Loop, every_step

NUMBERS = {"zero": np.int64(0), "one": np.int64(1), "two": np.int64(2), "last": np.int64(-1)}
NUMBERS |= {"first": [0], "second": [1], "nought": 0.0, "yes": True}


def same(found, expected):
    if isinstance(expected, list):
        assert isinstance(found, list)
        assert len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            same(*pair)
    elif expected is None:
        assert found is None
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


def checked(signature, body, samples, opset=18, **constants):
    model = parsed(signature, body, opset, **NUMBERS, **constants)
    compiled = hlprims.onnx.compile(model)
    for inputs in samples:
        same(compiled.run(inputs), reference(model, inputs))
    return compiled


def counted(x, *counts):
    return [{"x": x, "n": np.array(n)} for n in counts]


def appending(step, start="SequenceEmpty()", count="n", name="all"):
    """`step` makes `new` from `old`."""
    return f"""{name}0 = {start}  {name} = Loop({count}, yes, {name}0) <body = b
        (int64 i, bool go, seq(float[]) old) => (bool on, seq(float[]) new) {{
        on = Identity(go)  {step} }}>"""


PREFIX = "k = Unsqueeze(i, first)  part = Slice(x, first, k, second)"
GROWING = appending(f"{PREFIX}  new = SequenceInsert(old, part)")
IF_POSITIVE = """row = Gather(x, i)  top = Gather(row, zero)  up = Greater(top, nought)
    new = If(up) <then_branch = t () => (seq(float[]) more) { more = SequenceInsert(old, row) },
        else_branch = e () => (seq(float[]) kept) { kept = Identity(old) }>"""
NESTED = """new = Loop(i, yes, old) <body = c (int64 k, bool more, seq(float[]) inner)
    => (bool yet, seq(float[]) longer) {
    yet = Identity(more)  row = Gather(x, k)  longer = SequenceInsert(inner, row) }>"""
ROWS = {
    "always": "row = Gather(x, i)  new = SequenceInsert(old, row)",
    "in a branch": IF_POSITIVE,
    "in another loop": NESTED,
}


def test_a_sequence_of_known_length_costs_no_kernel():
    body = """row = Gather(x, zero)  s = SequenceConstruct(x, row)  t = SequenceInsert(s, x, last)
        u = SequenceErase(t, zero)  y = SequenceAt(u, last)  n = SequenceLength(u)"""
    checked("(float[2, 4] x) => (float[] y, int64 n)", body, [{"x": normal(2, 4)}])


@pytest.mark.slow
@pytest.mark.parametrize("how", ROWS)
def test_a_loop_appends_in_place(how):
    body = f"{appending(ROWS[how])}  y = ConcatFromSequence<axis = 1, new_axis = 1>(all)"
    x = np.float32([[1, 2, 3, 4], *normal(299, 4)])
    compiled = checked("(float[N, 4] x, int64 n) => (float[] y)", body, counted(x, 2, 300, 7))
    planner = compiled._planner
    program = planner.program(planner.sketch([x.shape, ()]))
    loop = next(step for step in program.steps if isinstance(step, Loop))
    # No step of an iteration touches as much as has been carried so far.
    carried = {str(size) for size in loop.body[0].symbols[1:]}
    calls = [step for step in every_step(loop.body) if isinstance(step, Call)]
    assert carried
    assert not carried & {str(n) for c in calls for o in c.operands for n in o.tensor.shape}


def test_items_of_several_shapes():
    body = f"""{GROWING}  y = ConcatFromSequence<axis = 1>(all)  item = SequenceAt(all, at)
        fewer = SequenceErase(all, at)  more = SequenceInsert(fewer, x, at)
        length = SequenceLength(all)"""
    signature = """(float[3, 9] x, int64 n, int64 at)
        => (float[] y, float[] item, seq(float[]) more, int64 length)"""
    calls = [(5, 2), (9, -1), (3, 0), (2, 1), (8, -7)]
    samples = [{"x": normal(3, 9), "n": np.array(n), "at": np.array(at)} for n, at in calls]
    compiled = checked(signature, body, samples)
    with pytest.raises(RuntimeError, match="position 5 is out of range for a sequence of 5"):
        compiled.run(samples[0] | {"at": np.array(5)})
    with pytest.raises(RuntimeError, match=r"ConcatFromSequence 'y': the sequence is empty|of 0"):
        compiled.run(samples[0] | {"n": np.array(0)})


def test_items_that_do_not_join():
    model = parsed(
        "(float[3, 9] x, int64 n) => (float[] y)",
        f"{GROWING}  y = ConcatFromSequence<axis = 0>(all)",
        **NUMBERS,
    )
    with pytest.raises(RuntimeError, match="'y': axis 1 is 1 in item 1, but 0 in the first"):
        hlprims.onnx.compile(model).run(*counted(normal(3, 9), 3))


def test_a_loop_reads_what_it_has_appended():
    step = """a = SequenceAt(old, last)  b = SequenceAt(old, i)  c = Add(a, b)
        new = SequenceInsert(old, c)"""
    body = appending(step, "SequenceConstruct(x, x)")
    checked("(float[4] x, int64 n) => (seq(float[]) all)", body, counted(normal(4), 0, 1, 30))


@pytest.mark.parametrize(
    "split", ["<keepdims = 0, axis = 1>(x)", "<axis = 1>(x, two)", "<axis = 1>(x, n)"]
)
def test_a_split_of_any_length_is_mapped(split):
    body = f"""parts = SplitToSequence{split}  y, shapes = SequenceMap(parts, nought) <body = b
        (float[] p, float q) => (float[] r, int64[] s) {{ r = Max(p, q)  s = Shape(p) }}>"""
    samples = [{"x": normal(2, sum(n)), "n": np.array(n)} for n in ([3, 0, 4], [2] * 70, [1])]
    checked("(float[2, N] x, int64[K] n) => (seq(float[]) y, seq(int64[]) shapes)", body, samples)


def test_lists_and_none_as_inputs():
    body = """has = OptionalHasElement(extra)  y = If(has) <
        then_branch = t () => (seq(float[]) a) {
            x = OptionalGetElement(extra)  a = SequenceInsert(items, x) },
        else_branch = e () => (seq(float[]) b) { b = Identity(items) }>
        back = Identity(extra)"""
    signature = """(seq(float[N]) items, optional(float[N]) extra)
        => (seq(float[]) y, optional(float[N]) back)"""
    lists = [normal(3), normal(0), normal(5)], [normal(2)]
    samples = [{"items": items, "extra": extra} for items in lists for extra in (None, normal(4))]
    compiled = checked(signature, body, samples)
    assert [each.dtype for each in compiled.inputs] == ["seq(float32)", "optional(float32)"]
    same(pickle.loads(pickle.dumps(compiled)).run({"items": []}), [[], None])
    with pytest.raises(TypeError, match="'items' must be a list of arrays"):
        compiled.run({"items": normal(3)})
    with pytest.raises(ValueError, match="must have one rank"):
        compiled.run({"items": [normal(3), normal(1, 3)]})
    session = hlprims.onnx.InferenceSession(parsed(signature, body, 18).SerializeToString())
    assert [each.type for each in session.get_outputs()] == [
        "seq(tensor(float))",
        "optional(tensor(float))",
    ]
    same(session.run(["back"], samples[1]), [normal(4)])


def test_an_optional_that_a_loop_fills():
    body = """none = Optional<type = float[4]>()  best = Loop(n, yes, none) <body = b
        (int64 i, bool go, optional(float[4]) old) => (bool on, optional(float[4]) new) {
        on = Identity(go)  row = Gather(x, i)  has = OptionalHasElement(old)
        top = If(has) <then_branch = t () => (float[4] a) {
            was = OptionalGetElement(old)  a = Max(was, row) },
            else_branch = e () => (float[4] c) { c = Identity(row) }>
        new = Optional(top) }>
        y = OptionalGetElement(best)"""
    model = parsed("(float[9, 4] x, int64 n) => (float[4] y)", body, 18, **NUMBERS)
    compiled, x = hlprims.onnx.compile(model), normal(9, 4)
    for n in (1, 9):
        same(compiled.run(*counted(x, n)), [x[:n].max(0)])
    with pytest.raises(ValueError, match="the optional is empty"):
        compiled.run(*counted(x, 0))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("s = SequenceConstruct(x)  y = Relu(s)", "Relu 'y': its input x must be a tensor"),
        ("y = SequenceAt(x, zero)", "its input sequence must be a sequence"),
        ("s = SequenceConstruct(x)  y = SequenceAt(s, one)", "position 1 is out of range"),
        ("y = SequenceConstruct(x)", "the output 'y' is not the tensor"),
        ("s = SequenceConstruct(x, nought)  y = SequenceAt(s, n)", "items of ranks 1 and 0"),
    ],
)
def test_what_makes_no_sense_is_refused(body, message):
    with pytest.raises(ValueError, match=message):
        hlprims.onnx.compile(parsed("(float[4] x, int64 n) => (float[] y)", body, **NUMBERS))


SCANNED = """body = b (float[] sum, float[] p, float[] q) => (float[] new, float[] r, float[] s) {
    r = Mul(p, q)  new = Max(sum, r)  s = Neg(new) }, num_scan_inputs = 2"""


def test_a_scan_along_any_axes_in_either_direction():
    body = f"""y, z, w = Scan(start, x, x) <{SCANNED}, scan_input_axes = [1, -1],
        scan_input_directions = [0, 1], scan_output_axes = [-1, 0],
        scan_output_directions = [1, 0]>"""
    samples = [{"x": normal(4, n)} for n in (5, 1, 200)]
    checked("(float[4, N] x) => (float[] y, float[] z, float[] w)", body, samples, start=normal(4))


def test_the_first_scan_has_a_batch_and_lengths():
    body = f"y, z, w = Scan(n, start, x, x) <{SCANNED}, directions = [0, 1]>"
    samples = counted(normal(2, 5, 4), [5, 5], [2, 4])
    signature = "(float[2, 5, 4] x, int64[2] n) => (float[] y, float[] z, float[] w)"
    checked(signature, body, samples, 8, start=normal(2, 4))


def test_sequences_in_a_bundle(tmp_path):
    body = f"{GROWING}  y = ConcatFromSequence<axis = 1>(all)"
    model = parsed("(float[3, 9] x, int64 n) => (float[] y, seq(float[]) all)", body, **NUMBERS)
    net = hp.load(hp.build(hlprims.onnx.compile(model), tmp_path / "net", targets=[BEST]))
    assert [each.name for each in net.outputs] == ["y", "all", "all.table"]
    for inputs in counted(normal(3, 9), 4, 40, 1):
        (y, data, table), (joined, items) = net.run(inputs), reference(model, inputs)
        same([y, data], [joined, np.concatenate([item.ravel() for item in items])])
        assert table[:, 1:].tolist() == [list(item.shape) for item in items]


def test_items_that_give_a_shape():
    """This is how TorchScript writes `repeat_interleave`."""
    step = """count = SequenceAt(counts, i)  row = SequenceAt(rows, i)
        shape = Concat<axis = 0>(count, second)  copies = Expand(row, shape)
        new = SequenceInsert(old, copies)"""
    body = f"""length = Shape(n)  ones = Expand(one, length)  size = Size(n)
        counts = SplitToSequence(n, ones)  rows = SplitToSequence(x, ones)
        {appending(step, count="size")}  y = ConcatFromSequence<axis = 0>(all)"""
    samples = [{"x": normal(len(n), 4), "n": np.array(n)} for n in ([2, 0, 3], [1, 2] * 50)]
    checked("(float[N, 4] x, int64[N] n) => (float[] y)", body, samples)

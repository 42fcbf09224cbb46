"""The operators that ONNX Runtime's tools write, beside its own kernels."""

import numpy as np
import onnxruntime
import pytest
from onnx_models import agree, checked, normal, parsed, primitives

import hlprims.onnx

MS = "com.microsoft."


def of_floats(inputs, outputs, body, **constants):
    """In `body`, a $ stands for the domain. Outputs are float32, or else declared."""
    results = ", ".join(each if " " in each else f"float[] {each}" for each in outputs.split(","))
    return parsed(f"({inputs}) => ({results})", body.replace("$", MS), **constants)


def test_products_and_their_activations():
    activations = {
        "Relu": "",
        "Tanh": "",
        "Sigmoid": "",
        "LeakyRelu": ", activation_params = [0.3]",
        "Clip": ", activation_params = [-0.5, 2.0]",
        "HardSigmoid": ", activation_params = [0.3, 0.4]",
    }
    body = "".join(
        f'{name} = $FusedConv<activation = "{name}", pads = [0, 1]{numbers}>(x, w, b, z) '
        for name, numbers in activations.items()
    )
    weights = {"w": normal(4, 4, 2), "b": normal(4)}
    model = of_floats("float[1, 4, 5] x, float[1, 4, 5] z", ",".join(activations), body, **weights)
    assert primitives(checked(model)).count("conv") == len(activations)
    body = """
        p = $FusedGemm<activation = "Selu", activation_alpha = 1.5, activation_gamma = 0.5,
                       transB = 1, alpha = 0.5, beta = 2.0>(a, w, b)
        q = $FusedGemm<activation = "HardSigmoid", activation_alpha = 0.1, activation_beta = 0.3,
                       transA = 1>(a, w)
        r = $FusedMatMul<transBatchA = 1, transA = 1, transBatchB = 1, alpha = 0.25>(s, s)
        t = $FusedMatMul<transA = 1, transB = 1>(b, s)"""
    inputs = "float[4, 4] a, float[5, 2, 3, 4] s"
    checked(of_floats(inputs, "p,q,r,t", body, w=normal(4, 4), b=normal(4)))


def test_gelus_and_norms_fuse_at_any_size():
    body = """
        e, lengths, embedded = $EmbedLayerNormalization(ids, kinds, words, places, sorts, g, b, ids)
        m = MatMul(e, w)  a = $BiasGelu(m, b)  n = MatMul(a, w)  f = $FastGelu(n, b)
        o = MatMul(f, w)  s, "", "", total = $SkipLayerNormalization<epsilon = 0.1>(o, e, g, b, g)
        p = MatMul(s, w)  q = $QuickGelu(p)  u = $Gelu(q)
        r, "", "", sum = $SkipSimplifiedLayerNormalization(u, total, g, b)
        y, inverse = SimplifiedLayerNormalization<epsilon = 0.5>(r, g)"""
    tables = {"words": normal(9, 8), "places": normal(70, 8), "sorts": normal(2, 8)}
    weights = {"w": normal(8, 8), "g": normal(8), "b": normal(8, seed=1)}
    outputs = "y,sum,embedded,inverse,int32[] lengths"
    model = of_floats("int32[B, S] ids, int32[B, S] kinds", outputs, body, **tables, **weights)
    compiled, rng = hlprims.onnx.compile(model), np.random.default_rng(0)
    for shape in ((1, 1), (3, 70), (2, 5)):
        ids, kinds = (rng.integers(0, most, shape, np.int32) for most in (3, 2))
        agree(compiled, model, ids=ids, kinds=kinds)
    assert len(compiled._plans) == 1
    assert "gemm gemm gemm layer_norm gemm layer_norm" in " ".join(primitives(compiled))
    with pytest.raises(ValueError, match="71 tokens, and only 70 positions"):
        compiled.run(dict.fromkeys(["ids", "kinds"], np.zeros((1, 71), np.int32)))


def test_those_that_onnx_runtime_has_only_for_gpus():
    body = """
        y, sum = $SkipGroupNorm<groups = 2, activation = 1>(x, g, b, skip, g)
        z = $GroupNorm<groups = 2, activation = 0, channels_last = 0>(x, g, b)
        gated = $BiasSplitGelu(x, b)  added = $BiasAdd(x, b, x)"""
    spelled = """
        s = Add(x, spread)  sum = Add(s, g)  maps = Transpose<perm = [0, 3, 1, 2]>(sum)
        n = GroupNormalization<num_groups = 2>(maps, g, b)  a = $QuickGelu<alpha = 1.0>(n)
        y = Transpose<perm = [0, 2, 3, 1]>(a)  z = GroupNormalization<num_groups = 2>(x, g, b)
        t = Add(x, b)  left, right = Split<axis = 3, num_outputs = 2>(t)  gate = Gelu(right)
        gated = Mul(left, gate)  added = Add(t, x)"""
    weights = {"g": normal(4), "b": normal(4, seed=1), "skip": normal(2, 4)}
    ends = "float[2, 4, 3, 4] x", "y,sum,z,gated,added"
    theirs = of_floats(*ends, spelled, opset=21, spread=normal(2, 4)[:, None, None], **weights)
    agree(hlprims.onnx.compile(of_floats(*ends, body, **weights)), theirs)


def test_attention_with_every_kind_of_mask():
    masks = {"ends": "B", "spans": "E", "offsets": "O", "keys": "B, T", "pairs": "B, S, T"}
    body = "".join(
        f"{name}_y = $Attention<num_heads = 2, mask_filter_value = -3.0>(x, w, b, {name}, past) "
        for name in ("ends", "spans", "keys", "pairs")
    )
    body += """
        offsets_y = $MultiHeadAttention<num_heads = 2>(x, past_x, past_x, b, offsets)
        y, present = $Attention<num_heads = 2, unidirectional = 1, scale = 0.3>(x, w, b, keys, past)
        z = $Attention<num_heads = 2, qkv_hidden_sizes = [4, 4, 16]>(x, w, b, "", "", bias)"""
    body = body.replace("_y = $A", "_y, PRESENT = $A")
    for number in range(4):  # ONNX Runtime takes a past only with a present.
        body = body.replace("PRESENT", f"present{number}", 1)
    inputs = "".join(f"int32[{shape}] {name}, " for name, shape in masks.items())
    inputs += "float[B, S, 8] x, float[2, B, 2, P, 4] past, float[1, 2, S, S] bias, "
    outputs = ",".join(f"{name}_y" for name in masks) + ",y,z,present"
    model = of_floats(
        f"{inputs}float[B, T, 8] past_x", outputs, body, w=normal(8, 24), b=normal(24)
    )
    compiled, rng = hlprims.onnx.compile(model), np.random.default_rng(0)
    for batch, new, old in ((2, 5, 3), (3, 2, 6), (2, 6, 2)):
        keys = old + new
        ends = rng.integers(2, keys + 1, batch)
        given = {
            "ends": ends,
            "spans": [*ends, *rng.integers(0, 2, batch)],
            "offsets": [*ends, *np.arange(batch + 1) * new, *np.arange(batch + 1) * keys],
            "keys": rng.integers(0, 2, (batch, keys)) | (np.arange(keys) == 0),
            "pairs": rng.integers(0, 2, (batch, new, keys)),
        }
        floats = {"x": normal(batch, new, 8), "past": normal(2, batch, 2, old, 4)}
        floats |= {"bias": normal(1, 2, new, new), "past_x": normal(batch, keys, 8)}
        agree(compiled, model, **floats, **{k: np.int32(v) for k, v in given.items()})
    assert primitives(compiled).count("attention") == 7


def test_multi_head_attention_and_rotary_embedding():
    body = """
        q = $RotaryEmbedding(x, first, cos, sin)
        k = $RotaryEmbedding<interleaved = 1, num_heads = 1, rotary_embedding_dim = 4>(
            x, places, cos, sin)
        turned = $RotaryEmbedding(past, first, cos, sin)
        y, keys, values = $MultiHeadAttention<num_heads = 2, unidirectional = 1>(
            q, k, x, b, "", "", past, turned)
        z = $MultiHeadAttention<num_heads = 2, scale = 0.2>(y, keys, values, b)"""
    inputs = "float[B, S, 8] x, float[B, 2, P, 4] past, int64[1] first, int64[B, S] places"
    tables = {"cos": normal(20, 2), "sin": normal(20, 2, seed=1), "b": normal(24)}
    model = of_floats(inputs, "z,keys,values", body, **tables)
    compiled, rng = hlprims.onnx.compile(model), np.random.default_rng(0)
    for batch, new, old in ((1, 5, 0), (1, 1, 5), (3, 2, 6)):
        places = {"first": np.int64([old]), "places": rng.integers(0, 20, (batch, new))}
        agree(compiled, model, x=normal(batch, new, 8), past=normal(batch, 2, old, 4), **places)
    assert len(compiled._plans) == 1


def grouped(options="", rest="", is_packed=False):
    """The mask gives the lengths, as in the files of ONNX Runtime's builder."""
    body = f"""
        count = ReduceSum<keepdims = 0>(mask, one)  place = Sub(count, one)
        last = Cast<to = 6>(place)  shape = Shape(mask)  length = Gather(shape, second)
        total = Cast<to = 6>(length)  q, k, v = Split<axis = 2>(x, widths)
        y, keys, values = $GroupQueryAttention<num_heads = 4, kv_num_heads = 2{options}>(
            {'x, "", ""' if is_packed else "q, k, v"}, old_keys, old_values, last, total{rest})"""
    inputs = """float[B, S, 128] x, int64[B, T] mask, float[B, 2, P, 16] old_keys,
        float[B, 2, P, 16] old_values, int64[B, S] places, float[1, 4, S, T] bias"""
    tables = {"cos": normal(20, 8), "sin": normal(20, 8, seed=1), "sinks": normal(4)}
    numbers = {"one": [1], "second": np.int64(1), "widths": [64, 32, 32]}
    return of_floats(inputs, "y,keys,values", body, **tables, **numbers)


def step(lengths, new, room):
    batch, total = len(lengths), max(lengths)
    return {
        "x": normal(batch, new, 128),
        "mask": np.int64(np.arange(total) < np.c_[lengths]),
        "old_keys": normal(batch, 2, room, 16),
        "old_values": normal(batch, 2, room, 16, seed=1),
        "places": np.random.default_rng(0).integers(0, 9, (batch, new)),
        "bias": normal(1, 4, new, total),
    }


@pytest.mark.parametrize(
    "form",
    [
        (", do_rotary = 1, local_window_size = 3, scale = 0.1", ", cos, sin"),
        (", do_rotary = 1, rotary_interleaved = 1", ", cos, sin, places, bias, sinks", True),
        (", causal = 0, smooth_softmax = 1",),
    ],
)
def test_group_query_attention(form):
    compiled = hlprims.onnx.compile(model := grouped(*form))
    prompts = [([6], 6, 0), ([5, 4], 5, 0), ([5, 5], 5, 12)]
    later = [([7], 1, 6), ([6, 3, 1], 1, 5), ([4, 9], 1, 12), ([9], 4, 5), ([9], 2, 12)]
    for sizes in prompts + later:
        agree(compiled, model, **step(*sizes))
    assert len(compiled._plans) == 1
    with pytest.raises(RuntimeError, match="GroupQueryAttention 'y'"):
        compiled.run(step([9], 1, 5))


def test_a_total_length_that_is_data_and_no_cache():
    body = """y, keys, values = $GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(
        x, "", "", "", "", last, total)"""
    model = of_floats("float[B, S, 64] x, int32[B] last, int32 total", "y,keys,values", body)
    compiled = hlprims.onnx.compile(model)
    for new in (5, 2):
        lengths = {"last": np.int32([new - 1] * 2), "total": np.array(new, np.int32)}
        agree(compiled, model, x=normal(2, new, 64), **lengths)


def test_layers_share_what_they_each_work_out():
    body = """a = $Attention<num_heads = 2>(x, w, b, mask)
              y = $Attention<num_heads = 2>(a, w, b, mask)"""
    inputs, weights = "float[2, 5, 8] x, int32[2, 5] mask", {"w": normal(8, 24), "b": normal(24)}
    model = of_floats(inputs, "y", body, **weights)
    compiled = checked(model, x=normal(2, 5, 8), mask=np.int32(normal(2, 5) > -0.5))
    assert sorted(primitives(compiled)) == ["attention"] * 2 + ["elementwise"] + ["gemm"] * 2


@pytest.mark.parametrize(
    ("name", "level", "advice"),
    [("net.onnx", "ALL", "optimise it at ORT_ENABLE_EXTENDED"), ("net.ort", "BASIC", "the .onnx")],
)
def test_files_for_onnx_runtime_alone_are_refused(tmp_path, name, level, advice):
    weights = {"w": normal(16, 16, 1, 1)}
    model = of_floats("float[1, 16, 4, 4] x", "y", "c = Conv(x, w)  y = Relu(c)", **weights)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / name), 4
    levels = onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = getattr(levels, f"ORT_ENABLE_{level}")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    with pytest.raises(hlprims.onnx.UnsupportedError, match=advice):
        hlprims.onnx.compile(tmp_path / name)

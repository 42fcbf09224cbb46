"""The operators that ONNX Runtime's tools write, beside its own kernels."""

import numpy as np
import onnxruntime
import pytest
from onnx_models import agree, checked, normal, parsed, primitives
from support import BEST

import hlprims as hp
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
    keys = np.int32(normal(2, 8) > 0) | (np.arange(8) == 0)
    masks = {"ends": [8, 3], "spans": [5, 7, 1, 0], "keys": keys, "pairs": normal(2, 5, 8) > 0}
    options = "num_heads = 2, mask_filter_value = -3.0"
    body = "".join(
        f"{name}_y, {name}_present = $Attention<{options}>(x, w, b, {name}, past) "
        for name in masks
    )
    body += """
        offsets_y = $MultiHeadAttention<num_heads = 2>(x, whole, whole, b, offsets)
        y, present = $Attention<num_heads = 2, unidirectional = 1>(x, w, b, keys, past)
        z = $Attention<num_heads = 2, scale = 0.3, qkv_hidden_sizes = [4, 4, 16]>(
            x, w, b, "", "", bias)"""
    given = {k: np.int32(v) for k, v in (masks | {"offsets": [4, 6, 0, 5, 10, 0, 8, 16]}).items()}
    inputs = "".join(f"int32{list(v.shape)} {k}, " for k, v in given.items()) + "float[2, 5, 8] x"
    weights = {"w": normal(8, 24), "b": normal(24), "bias": normal(1, 2, 5, 5)}
    caches = {"past": normal(2, 2, 2, 3, 4), "whole": normal(2, 8, 8)}
    outputs = ",".join(f"{name}_y" for name in given) + ",y,z,present"
    model = of_floats(inputs, outputs, body, **weights, **caches)
    assert primitives(checked(model, x=normal(2, 5, 8), **given)).count("attention") == 7


@pytest.mark.slow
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
        float[B, 2, P, 16] old_values"""
    inputs += ", int64[B, S] places" * ("places" in rest) + ", float[1, 4, S, T] bias" * (
        "bias" in rest
    )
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
    }


def extras(batch, new, total):
    places = np.random.default_rng(0).integers(0, 9, (batch, new))
    return {"places": places, "bias": normal(1, 4, new, total)}


PROMPTS = [([6], 6, 0), ([5, 4], 5, 0), ([5, 5], 5, 12), ([3], 3, 12)]
LATER = [([7], 1, 6), ([6, 3, 1], 1, 5), ([4, 9], 1, 12), ([9], 4, 5), ([9], 2, 12)]


@pytest.mark.slow
def test_group_query_attention_at_any_size_and_in_a_bundle(tmp_path):
    model = grouped(", do_rotary = 1, local_window_size = 3, scale = 0.1", ", cos, sin")
    shapes = {"x": (1, range(1, 7), 128), "mask": (1, range(1, 13))}
    single = hlprims.onnx.compile(model, shapes | {"old_keys": (1, 2, range(13), 16)})
    bundle = hp.load(hp.build(single, tmp_path, targets=[BEST]))
    compiled = hlprims.onnx.compile(model)
    padded = step([9], 1, 8) | {"mask": np.int64([np.arange(9) > 2])}
    for inputs in [*(step(*sizes) for sizes in PROMPTS + LATER), padded]:
        agree(compiled, model, **inputs)
        if len(inputs["x"]) == 1:
            agree(bundle, model, **inputs)
    assert len(compiled._plans) == 2  # A single sequence has its own.
    with pytest.raises(RuntimeError, match="GroupQueryAttention 'y'"):
        compiled.run(step([9], 1, 5))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "rest", "sizes"),
    [
        (", do_rotary = 1, rotary_interleaved = 1", ", cos, sin, places, bias, sinks", PROMPTS[1]),
        (", do_rotary = 1", ", cos, sin, places", LATER[3]),
        (", causal = 0, smooth_softmax = 1", "", PROMPTS[1]),
        (", softcap = 0.5", "", PROMPTS[1]),
    ],
)
def test_the_options_of_group_query_attention(options, rest, sizes):
    model, inputs = grouped(options, rest, is_packed=True), step(*sizes)
    inputs |= {k: v for k, v in extras(*inputs["x"].shape[:2], max(sizes[0])).items() if k in rest}
    shapes = {name: array.shape for name, array in inputs.items()}
    agree(hlprims.onnx.compile(model, shapes), model, **inputs)


def test_a_total_length_that_is_data_and_no_cache():
    body = """y, keys, values = $GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(
        x, "", "", "", "", last, total)"""
    model = of_floats("float[2, 5, 64] x, int32[2] last, int32 total", "y,keys,values", body)
    checked(model, x=normal(2, 5, 64), last=np.int32([4, 4]), total=np.array(5, np.int32))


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

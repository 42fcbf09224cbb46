"""Layouts, reorders, and arrays as users really hold them."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import LAYOUTS, X86, check, integers, nans

import hlprims as hp

X, W = integers(2, 4, 5, 6), integers(8, 4, 3, 3, seed=1)
WINDOWS = np.lib.stride_tricks.sliding_window_view(X, (3, 3), (2, 3))
Y = np.einsum("nihwyx,oiyx->nohw", WINDOWS, W)


def misaligned(a):
    copy = np.frombuffer(bytearray(a.nbytes + 1), np.float32, offset=1).reshape(a.shape)
    copy[...] = a
    return copy


def read_only(a):
    return np.lib.stride_tricks.as_strided(a, writeable=False)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


DISGUISES = {
    "fortran": np.asfortranarray,
    "gaps": lambda a: np.repeat(a, 2, -1)[..., ::2],
    "reversed": lambda a: a[..., ::-1].copy()[..., ::-1],
    "big-endian": lambda a: a.astype(">f4"),
    "misaligned": misaligned,
    "read-only": read_only,
    "buffer": memoryview,
    "dlpack": OnlyDLPack,
}


@pytest.mark.parametrize("name", DISGUISES)
def test_any_array_reads_like_a_clean_copy(name):
    assert_array_equal(hp.conv(DISGUISES[name](X), DISGUISES[name](W)), Y)


def test_broadcast_input():
    assert_array_equal(hp.conv(np.broadcast_to(X[:1], X.shape), W), Y[[0, 0]])


@pytest.mark.parametrize("name", ["fortran", "gaps", "reversed", "big-endian", "misaligned"])
def test_any_writable_array_can_be_out(name):
    out = DISGUISES[name](nans(*Y.shape))
    assert hp.conv(X, W, out=out) is out
    assert_array_equal(out, Y)


@pytest.mark.parametrize("name", ["buffer", "dlpack"])
def test_another_librarys_memory_can_be_out(name):
    out = nans(*Y.shape)
    hp.conv(X, W, out=DISGUISES[name](out))
    assert_array_equal(out, Y)


def test_an_out_that_only_gives_copies_is_refused():
    class OnDisk:
        def __array__(self, dtype=None, copy=None):
            return nans(*Y.shape)

    with pytest.raises(TypeError, match="this OnDisk gives only a copy"):
        hp.conv(X, W, out=OnDisk())


def test_masked_elements_are_refused():
    with pytest.raises(TypeError, match="x has masked elements"):
        hp.conv(np.ma.masked_less(X, 0), W)


@pytest.mark.torch
def test_tensors_that_numpy_cannot_import():
    torch = pytest.importorskip("torch")
    x = torch.tensor([[[1.0, 2, 4, 3]]])
    out = torch.full((1, 1, 2), torch.nan, dtype=torch.bfloat16)
    hp.max_pool(x.bfloat16(), 2, out=out)
    assert out.tolist() == [[[2, 4]]]

    negated = torch.complex(x, x).conj().imag
    assert hp.max_pool(negated, 2).tolist() == [[[-1, -3]]]
    with pytest.raises(TypeError, match="gives only a copy"):
        hp.max_pool(x, 1, out=negated)


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (nans(2, 8, 3, 5), ValueError, "out has shape"),
        (np.zeros(Y.shape), TypeError, "out is float64"),
        (read_only(nans(*Y.shape)), ValueError, "read-only"),
        (Y.tolist(), TypeError, "out must be memory"),
        (np.lib.stride_tricks.as_strided(nans(1), Y.shape, [0] * 4), ValueError, "share their"),
        (X.ravel()[8 : 8 + Y.size].reshape(Y.shape), ValueError, "out overlaps x"),
    ],
)
def test_bad_out_is_refused_before_anything_is_written(out, error, message):
    before = np.array(out)
    with pytest.raises(error, match=message):
        hp.conv(X, W, out=out)
    assert_array_equal(out, before)


def test_the_result_has_the_layout_of_the_input():
    nhwc = np.ascontiguousarray(X.transpose(0, 2, 3, 1))
    assert hp.conv(nhwc.transpose(0, 3, 1, 2), W).transpose(0, 2, 3, 1).flags.c_contiguous
    assert hp.conv(X, W).flags.c_contiguous
    blocked = hp.conv(hp.reorder(X, "blocked16"), W)
    assert (blocked.layout, blocked.shape) == ("blocked16", Y.shape)
    assert_array_equal(np.asarray(blocked), Y)


def test_an_empty_batch():
    assert hp.conv(X[:0], W).shape == (0, 8, 3, 4)
    assert hp.reorder(X[:0], "blocked8").shape == (0, 4, 5, 6)


def test_blocked_storage():
    x = np.arange(1, 21, dtype=np.float32).reshape(1, 10, 2)
    blocked = hp.reorder(x, "blocked8")
    assert blocked.data.shape == (1, 2, 2, 8)
    assert_array_equal(blocked.data[0, 0, 1], [2, 4, 6, 8, 10, 12, 14, 16])
    assert_array_equal(blocked.data[0, 1, 0], [17, 19, 0, 0, 0, 0, 0, 0])
    assert_array_equal(np.asarray(hp.Blocked(blocked.data, 10)), x)
    with pytest.raises(ValueError, match="17 channels do not fill 2 blocks"):
        hp.Blocked(blocked.data, 17)


@pytest.mark.parametrize(("source", "to"), list(np.ndindex(4, 4)))
def test_reorder(source, to):
    shape = ["2x19x3x23", "1x3x700", "3x40x2x3x5"][(source + 2 * to) % 3]
    options = {"layout": LAYOUTS[source], "to": LAYOUTS[to]}
    assert check("reorder", shape, X86[(source + to) % 3], **options) == 0


def test_reorder_keeps_every_bit():
    bits = np.arange(65536, dtype=np.uint16).reshape(1, 16, -1)
    y = hp.reorder(bits.view(ml_dtypes.bfloat16), "channels_last")
    assert y.dtype == ml_dtypes.bfloat16
    assert_array_equal(y.view(np.uint16), bits)


def test_unknown_layout():
    with pytest.raises(ValueError, match="did you mean 'channels_last'"):
        hp.reorder(X, "channel_last")

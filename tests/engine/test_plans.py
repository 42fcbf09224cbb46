import functools
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import integers, nans

import hlprims as hp

X, W, B = integers(2, 6, 50), integers(9, 6, 1, seed=1), integers(9, seed=2)
R = integers(2, 9, 50, seed=3)


def expected(x, residual):
    return np.maximum(W[..., 0] @ x + B[:, None] + residual, 0)


def layer(w=W, residual=R):
    post = [hp.post.add(residual), hp.post.relu()]
    return hp.plan(hp.conv, X, hp.constant(w), hp.constant(B), post=post)


def test_plan_all_checks_every_call_first_and_keeps_their_order():
    x = integers(2, 8, 4, 4)
    calls = [functools.partial(hp.max_pool, x, size) for size in (2, 4, 2)]
    assert [plan(x)[0, 0, 0, 0] for plan in hp.plan_all(calls)] == [
        x[0, 0, :size, :size].max() for size in (2, 4, 2)
    ]
    with pytest.raises(ValueError, match="window covers 9"):
        hp.plan_all([*calls, functools.partial(hp.max_pool, x, 9)])
    with pytest.raises(TypeError, match="partial"):
        hp.plan_all([hp.max_pool])


def test_a_plan_takes_what_was_not_constant():
    assert_array_equal(layer()(X, R), expected(X, R))
    assert_array_equal(layer(residual=hp.constant(R))(X), expected(X, R))
    assert_array_equal(hp.plan(hp.conv, X, W)(X, -W), -W[..., 0] @ X)


def test_constants_are_copied():
    w = W.copy()
    plan = layer(w)
    w[...] = 0
    assert_array_equal(plan(X, R), expected(X, R))


def test_the_batch_may_change():
    plan = layer()
    for batch, residuals in [(1, 1), (5, 5), (0, 0), (5, 1), (2, 2)]:
        x, residual = integers(batch, 6, 50), integers(residuals, 9, 50)
        assert_array_equal(plan(x, residual), expected(x, residual))


def test_results_are_never_reused():
    plan = layer()
    first = plan(X, R)
    plan(-X, R)
    assert_array_equal(first, expected(X, R))


def test_out_allocates_nothing():
    plan, out = layer(), nans(*R.shape)
    tracemalloc.start()
    plan(X, R, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < out.nbytes / 4
    assert_array_equal(out, expected(X, R))


def test_another_layout_is_converted():
    assert_array_equal(layer()(hp.reorder(X, "blocked8"), R), expected(X, R))


@pytest.mark.parametrize(
    ("arrays", "error", "message"),
    [
        ((X,), TypeError, r"takes 2 arrays \(x, post0\), not 1"),
        ((X[..., :40], R), ValueError, r"x has shape \(2, 6, 40\), but the plan needs"),
        ((X[0], R), ValueError, "x has shape"),
        ((X, integers(3, 9, 50)), ValueError, "does not broadcast"),
        ((X.astype(np.int32), R), TypeError, "x is int32"),
    ],
)
def test_wrong_arrays(arrays, error, message):
    with pytest.raises(error, match=message):
        layer()(*arrays)


def test_only_primitives_can_be_planned():
    with pytest.raises(TypeError, match=r"such as hp\.conv"):
        hp.plan(np.add, X, X)


def test_print_says_where_the_schedule_came_from():
    text = str(layer())
    assert "conv mb2ic6oc9_iw50ow50kw1pw0 plain bias add(2x9x50) relu" in text
    assert "algorithm: direct" in text and "from the default rule" in text


def test_pickle():
    assert_array_equal(pickle.loads(pickle.dumps(layer()))(X, R), expected(X, R))


def test_many_threads_with_many_batch_sizes_while_the_pool_is_resized(threads):
    plan = layer()

    def call(i):
        if i % 16 == 0:
            threads(1 + i % 5)
        x, residual = integers(1 + i % 7, 6, 50, seed=i), integers(1 + i % 7, 9, 50, seed=i)
        return np.array_equal(plan(x, residual), expected(x, residual))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(call, range(800)))

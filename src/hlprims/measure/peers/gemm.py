"""Matrix products in oneDNN and NumPy's OpenBLAS, and blocked ones in LIBXSMM."""

import contextlib
import ctypes
import functools
import os
import weakref
from ctypes import byref, c_int, c_void_p
from dataclasses import replace
from typing import Any

import numpy as np

from hlprims.engine import memory
from hlprims.measure.peers import Contender, PeerUnavailableError, import_peer, onednn
from hlprims.measure.trial import Trial
from hlprims.problems.blocked_gemm import BlockedGemm
from hlprims.problems.gemm import Gemm
from hlprims.schedules.knobs import largest_divisor

_LIBXSMM_TYPES = {"float64": 0, "float32": 1}
_LIBXSMM_TARGETS = {4: b"sse4", 8: b"hsw", 16: b"skx"}
"""By the lanes in a vector."""


def _onednn(trial: Trial, threads: int) -> list[Contender]:
    """Run on our layouts. Only a constant b is packed beforehand, as it is for us."""
    assert isinstance(trial.problem, Gemm)
    problem, c = trial.problem.canonical(), trial.problem.c
    if problem.alpha != 1 or (c and (c.shape != problem.y.shape[-1:] or problem.beta != 1)):
        raise PeerUnavailableError("the oneDNN peer has a bias, but neither alpha nor any other c")
    if problem.a.dtype in ("float64", "int16"):
        raise PeerUnavailableError(f"oneDNN has no {problem.a.dtype} product on a CPU")
    dnnl = onednn.load(trial.job.target.name, threads)

    def descriptor(b_layout: Any) -> c_void_p:
        layouts: Any = ((problem.a, problem.a.layout), (problem.b, b_layout), (y, y.layout))
        a, b, result = (dnnl.describe(t.shape, layout, t.dtype) for t, layout in layouts)
        bias = problem.c and dnnl.describe(problem.c.shape, "plain", problem.c.dtype)
        attributes = dnnl.attributes(problem.post, given, 1 << len(y.shape) - 1)
        return dnnl.create(
            "matmul_primitive_desc_create", dnnl.engine, a, b, bias, result, attributes
        )

    y, given = problem.y, onednn.parameters(problem, trial.arrays)
    layouts = {"b as it is": problem.b.layout} | ({"b packed": "any"} if problem.constant_b else {})
    roles = {onednn.SRC: problem.a, onednn.WEIGHTS: problem.b, onednn.BIAS: problem.c}
    found = dnnl.contenders(
        {name: functools.partial(descriptor, layout) for name, layout in layouts.items()},
        {role: trial.arrays[t.name].reshape(t.shape) for role, t in roles.items() if t} | given,
        {onednn.DST: y},
    )
    return [each.reshaped(trial.problem) for each in found]


def _onednn_float32(trial: Trial, threads: int) -> list[Contender]:
    """Without an instruction for bfloat16, oneDNN's float32 on the same numbers is its fastest."""
    problem = trial.problem
    if problem.factors[0].dtype != "bfloat16":
        raise PeerUnavailableError("onednn-float32 is a peer only for bfloat16")
    wide: Any = {name: replace(getattr(problem, name), dtype="float32") for name in "aby"}
    return _onednn(trial.widened(replace(problem, **wide)), threads)


def _openblas(trial: Trial, threads: int) -> list[Contender]:
    problem, pools = trial.problem, import_peer("threadpoolctl")
    assert isinstance(problem, Gemm)
    if problem.c or problem.alpha != 1:
        raise PeerUnavailableError("the OpenBLAS peer has neither alpha nor c")
    if problem.post or problem.a.dtype not in ("float32", "float64"):
        raise PeerUnavailableError("OpenBLAS has only float32 and float64, and no post-ops")
    if "OPENBLAS_CORETYPE" in os.environ:
        raise PeerUnavailableError("unset OPENBLAS_CORETYPE, so that OpenBLAS picks its best code")
    libraries = pools.ThreadpoolController().select(internal_api="openblas")
    if not libraries.info():
        raise PeerUnavailableError("this NumPy is not built on OpenBLAS")
    libraries.limit(limits=threads)
    for library in libraries.info():
        _shorten_spinning(library["filepath"])
    a, b = (memory.copied(trial.arrays[t.name], t) for t in (problem.a, problem.b))
    y = memory.allocator(problem.y)()
    name = "{version} {architecture}".format(**libraries.info()[0])
    return [Contender(name, functools.partial(np.matmul, a, b, y), lambda: {"y": y})]


@functools.cache
def _shorten_spinning(path: str) -> None:
    """Make OpenBLAS's idle threads sleep after 2^23 cycles, a few milliseconds.

    That still keeps them awake between its own calls. By default they would spin on through the
    next contender's turn. They read the setting when they start, so they are stopped here.
    """
    library = ctypes.CDLL(path)
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "23")
    with contextlib.suppress(AttributeError):  # a build without a pool of its own
        library.openblas_read_env()
        library.blas_thread_shutdown_()


@functools.cache
def _load_libxsmm() -> Any:
    try:
        for part in ("xsmmnoblas", "xsmm", "xsmmext"):
            library = ctypes.CDLL(f"lib{part}.so.1", os.RTLD_GLOBAL | os.RTLD_LAZY)
        library.libxsmm_blocked_gemm_handle_create.restype = c_void_p
    except (AttributeError, OSError) as error:
        raise PeerUnavailableError(
            f"LIBXSMM 1.17 cannot be loaded ({error}); put its lib folder in LD_LIBRARY_PATH"
        ) from None
    library.libxsmm_init()
    return library


def _libxsmm(trial: Trial, threads: int) -> list[Contender]:
    """Run with our blocks, at its default of one K block to a work item and with deeper ones."""
    problem, xsmm = trial.problem, _load_libxsmm()
    assert isinstance(problem, BlockedGemm)
    if problem.dtype not in _LIBXSMM_TYPES or (problem.alpha, problem.beta) != (1, 1):
        raise PeerUnavailableError("the LIBXSMM peer adds a product of floats to c; give --beta 1")
    xsmm.libxsmm_set_target_arch(_LIBXSMM_TARGETS[trial.job.target.lanes])
    a, b, c = (np.asarray(memory.copied(trial.arrays[t.name], t)) for t in problem.inputs)
    kind, one = _LIBXSMM_TYPES[problem.dtype], np.ones(1, problem.dtype)

    def contender(k_blocks: int) -> Contender | None:
        numbers = (byref(c_int(n)) for n in (*problem.block, 1, 1, 1, k_blocks))
        handle = c_void_p(
            xsmm.libxsmm_blocked_gemm_handle_create(
                *(threads, kind, kind, *problem.sizes, *numbers, one.ctypes, one.ctypes),
                *(None, None, None),
            )
        )
        if not handle:
            return None
        addresses = (c_void_p(array.ctypes.data) for array in (a, b, c))
        run = functools.partial(xsmm.libxsmm_blocked_gemm_omp, handle, *addresses, 1)

        def results() -> dict[str, Any]:
            c[...] = trial.arrays["c"]
            run()
            return {"y": c}

        made = Contender(f"b_k2={k_blocks}", run, results)
        weakref.finalize(made, _release, xsmm, handle, a, b)
        return made

    depths = dict.fromkeys([1, largest_divisor(problem.counts[2], 8), problem.counts[2]])
    return list(filter(None, map(contender, depths)))


def _release(xsmm: Any, handle: c_void_p, *arrays: object) -> None:
    """The arrays are arguments so that they live for as long as the handle does."""
    xsmm.libxsmm_blocked_gemm_handle_destroy(handle)


PEERS = {
    ("gemm", "onednn"): _onednn,
    ("gemm", "onednn-float32"): _onednn_float32,
    ("gemm", "openblas"): _openblas,
    ("blocked_gemm", "libxsmm"): _libxsmm,
}

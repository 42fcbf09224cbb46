"""As much of oneDNN 3's C interface as a benchmark needs."""

import ctypes
import functools
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_char_p, c_float, c_int, c_int64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.measure.peers import Contender, PeerUnavailableError
from hlprims.ops import type_reference
from hlprims.problems.problem import Problem
from hlprims.problems.scalar import Expression
from hlprims.problems.tensor import Tensor
from hlprims.problems.window import Window
from hlprims.runtime import cpu

# From dnnl_types.h.
TRAINING, INFERENCE = 64, 96
SRC, DST, WEIGHTS, BIAS, WORKSPACE = 1, 17, 33, 41, 64
DIFF_SRC, DIFF_DST, DIFF_WEIGHTS, DIFF_BIAS = 129, 145, 161, 169
_SCALES, _ZERO_POINTS = 4096, 8192
_TYPES = {"bfloat16": 2, "float32": 3, "int32": 4, "int8": 5, "uint8": 6}
_ANY, _BLOCKED = 1, {"blocked8": (69, 102, 142), "blocked16": (56, 78, 121)}
_QUERY_NAME, _QUERY_ARGUMENT = 8, 255
_CPU, _IN_ORDER, _UNIMPLEMENTED, _RELU, _CLIP = 1, 1, 3, 32, 46
_ALLOCATE = c_void_p(-1)
_CAPS = {"avx512f": "ALL", "avx2": "AVX2"}
"""oneDNN's name for the best that a target with such a feature may use."""


class _Argument(ctypes.Structure):
    _fields_ = (("role", c_int), ("memory", c_void_p))


def dims(numbers: Sequence[int]) -> Any:
    return (c_int64 * 12)(*numbers)


def window_dims(window: Window) -> dict[str, Any]:
    return {
        "strides": dims([a.stride for a in window]),
        "dilations": dims([a.dilation - 1 for a in window]),
        "before": dims([a.before for a in window]),
        "after": dims([a.after for a in window]),
    }


class OneDNN:
    """The library, with an engine and a stream. Get it from `load`."""

    def __init__(self, isa: str) -> None:
        os.environ["ONEDNN_MAX_CPU_ISA"] = _cap(isa)
        try:
            self.c = ctypes.CDLL("libdnnl.so.3")
        except OSError as error:
            raise PeerUnavailableError(
                f"oneDNN 3 cannot be loaded ({error}); put its lib folder in LD_LIBRARY_PATH"
            ) from None
        self.c.dnnl_primitive_desc_query_md.restype = c_void_p
        self.isa = isa
        self.engine = self.create("engine_create", _CPU, c_int64(0))
        self.stream = self.create("stream_create", self.engine, _IN_ORDER)

    def call(self, function: str, *arguments: Any) -> None:
        status = getattr(self.c, f"dnnl_{function}")(*arguments)
        if status == _UNIMPLEMENTED:
            raise NotImplementedError(function)
        if status:
            raise RuntimeError(f"oneDNN's {function} failed with status {status}")

    def create(self, function: str, *arguments: Any) -> c_void_p:
        handle = c_void_p()
        self.call(function, byref(handle), *arguments)
        return handle

    def describe(self, shape: Sequence[int], layout: str, dtype: str = "float32") -> c_void_p:
        """Return a memory descriptor for one of our layouts, or for "any"."""
        start = (len(shape), dims(shape), _TYPES[dtype])
        if layout == "any" or layout in _BLOCKED:
            tag = _ANY if layout == "any" else _BLOCKED[layout][len(shape) - 3]
            return self.create("memory_desc_create_with_tag", *start, tag)
        tensor = Tensor("", tuple(shape), layout)
        strides = sorted(zip((d.axis for d in tensor.digits), tensor.strides, strict=True))
        return self.create("memory_desc_create_with_strides", *start, dims([s for _, s in strides]))

    def attributes(
        self, chain: Expression, given: Mapping[int, NDArray[Any]] | None = None, channels: int = 0
    ) -> c_void_p:
        """`channels` is the mask of the weights' axes along which `parameters` may vary."""
        post = self.create("post_ops_create")
        for op in (op for op in chain if op.name != "quantize"):
            if op.name not in ("relu", "clip"):
                raise PeerUnavailableError(f"the oneDNN peer has relu and clip, but not {op.name}")
            numbers = map(c_float, (*op.numbers, 0)[:2])
            self.call(
                "post_ops_append_eltwise", post, _RELU if op.name == "relu" else _CLIP, *numbers
            )
        attributes = self.create("primitive_attr_create")
        self.call("primitive_attr_set_post_ops", attributes, post)
        for role, array in (given or {}).items():
            kind, mask = "scales" if role & _SCALES else "zero_points", channels * (array.size > 1)
            self.call(f"primitive_attr_set_{kind}_mask", attributes, role % _SCALES, mask)
        return attributes

    def contenders(
        self,
        descriptors: Mapping[str, Callable[[], c_void_p]],
        inputs: Mapping[int, NDArray[Any]],
        outputs: Mapping[int, Tensor],
    ) -> list[Contender]:
        """Try each way to describe a primitive. Keep those that get optimised code."""
        found = {}
        for layout, describe in descriptors.items():
            try:
                descriptor = describe()
            except NotImplementedError:
                continue
            name = c_char_p()
            self.call("primitive_desc_query", descriptor, _QUERY_NAME, 0, byref(name))
            if b"ref" not in (name.value or b""):
                found[f"{(name.value or b'').decode()} {layout}"] = descriptor
        return [self.contender(name, d, inputs, outputs) for name, d in found.items()]

    def contender(
        self,
        name: str,
        descriptor: c_void_p,
        inputs: Mapping[int, NDArray[Any] | c_void_p],
        outputs: Mapping[int, Tensor],
    ) -> Contender:
        """Reorder the inputs now, into what the primitive wants. One may be its memory already."""
        memory = {r: a for r, a in inputs.items() if isinstance(a, c_void_p)}
        memory |= {r: self._wrapped(a) for r, a in inputs.items() if r > _SCALES}
        owned = {r: self.memory_for(descriptor, r) for r in (*inputs, *outputs) if r not in memory}
        for role, array in inputs.items():
            if role in owned:
                self._reorder(np.ascontiguousarray(array), owned[role], inward=True)

        def results() -> dict[str, NDArray[Any]]:
            arrays = {role: np.empty(t.shape, t.dtype) for role, t in outputs.items()}
            for role, array in arrays.items():
                self._reorder(array, owned[role], inward=False)
            return {outputs[role].name: array for role, array in arrays.items()}

        contender = Contender(name, self.runner(descriptor, memory | owned), results)
        weakref.finalize(contender, memory.clear)
        for handle in owned.values():
            weakref.finalize(contender, self.c.dnnl_memory_destroy, handle)
        return contender

    def memory_for(self, descriptor: c_void_p, role: int) -> c_void_p:
        wanted = self.c.dnnl_primitive_desc_query_md(descriptor, _QUERY_ARGUMENT, role)
        return self.create("memory_create", c_void_p(wanted), self.engine, _ALLOCATE)

    def runner(self, descriptor: c_void_p, memory: Mapping[int, c_void_p]) -> Callable[[], object]:
        """On the CPU with OpenMP, executing a primitive returns when it is done."""
        arguments = (_Argument * len(memory))(*(_Argument(*pair) for pair in memory.items()))
        primitive = self.create("primitive_create", descriptor)
        execute = self.c.dnnl_primitive_execute
        return functools.partial(execute, primitive, self.stream, len(memory), arguments)

    def _wrapped(self, array: Any) -> c_void_p:
        plain = self.describe(array.shape, "plain", array.dtype.name)
        memory = self.create("memory_create", plain, self.engine, c_void_p(array.ctypes.data))
        vars(memory)["array"] = array  # which must live as long as the handle
        return memory

    def _reorder(self, array: NDArray[Any], memory: c_void_p, inward: bool) -> None:
        plain, theirs = self.describe(array.shape, "plain", array.dtype.name), c_void_p()
        self.call("memory_get_memory_desc", memory, byref(theirs))
        ours = self._wrapped(array)
        ends = [(plain, ours), (theirs, memory)]
        (source, src), (target, dst) = ends if inward else ends[::-1]
        engine = self.engine
        descriptor = self.create(
            "reorder_primitive_desc_create", source, engine, target, engine, None
        )
        self.runner(descriptor, {SRC: src, DST: dst})()


def parameters(problem: Problem, arrays: Mapping[str, NDArray[Any]]) -> dict[int, NDArray[Any]]:
    """Return a quantised product's scales, and those zero points that are not 0, by their roles."""
    found: dict[int, NDArray[Any]] = {}
    for role, tensor in zip(
        (SRC, WEIGHTS, DST), (*problem.factors, *problem.outputs), strict=False
    ):
        if tensor.quantization:
            scale, zero_point = type_reference.parameters(tensor, arrays)
            found[_SCALES | role] = scale.ravel()
            if zero_point.any():
                found[_ZERO_POINTS | role] = zero_point.ravel().astype(np.int32)
    return found


def _cap(isa: str) -> str:
    return next((_CAPS[feature] for feature in _CAPS if feature in cpu.ISAS[isa]), "SSE41")


_loaded: list[OneDNN] = []


def load(isa: str, threads: int) -> OneDNN:
    if not _loaded:
        _loaded.append(OneDNN(isa))
    (library,) = _loaded
    if _cap(library.isa) != _cap(isa):
        raise PeerUnavailableError(
            f"oneDNN is capped to {library.isa} for the life of this process"
        )
    library.c.omp_set_num_threads(threads)
    return library

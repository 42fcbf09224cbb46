"""`convert`, and the layers that it puts in place of PyTorch's.

Each is a subclass of the layer that it replaces, and differs only in `forward`.
"""

import functools
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hlprims.graph import algorithms
from hlprims.torch import functional, ops, tensors

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model, *, algorithm: str = "auto") -> Model:
    """Make a model's convolutions, pooling and linear layers run on hlprims, and return it.

    The model is changed in place. Its parameters, hooks and state dict stay as they are, so an
    optimiser that was made earlier still works. Subclasses of PyTorch's layers are left alone.
    `algorithm` is that of the convolutions, in all three passes.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    algorithms.checked(algorithm)
    for module in model.modules():
        if type(module) in _REPLACEMENTS:
            module.__class__ = _REPLACEMENTS[type(module)]
        if isinstance(module, _Layer):
            module._algorithm = algorithm
    return model


class _Layer(nn.Module):
    """Takes what the kernels can, and passes any other input to PyTorch's own layer."""

    _rank = 0
    _algorithm = "auto"

    def _takes(self, x: Tensor) -> bool:
        operands = [x, *(p for p in self._parameters.values() if p is not None)]
        # An exported graph should hold PyTorch's operations, which `optimize` and others know.
        if torch.compiler.is_exporting() or not tensors.are_memory(*operands):
            return False
        # Mixed types get PyTorch's own error, unless autocast makes them one.
        cast = tensors.autocast_type()
        is_one_type = cast == torch.bfloat16 if cast else len({t.dtype for t in operands}) == 1
        return is_one_type and all(map(tensors.is_float, operands))

    def _function(self, name: str) -> Any:
        return getattr(functional, f"{name}{self._rank}d")

    def _get_name(self) -> str:
        return f"hlprims.{type(self).__name__}"


class _Conv(_Layer):
    def _run(self, x: Tensor) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            x = F.pad(x, self._reversed_padding_repeated_twice, self.padding_mode)
            padding = 0
        options = (self.stride, padding, self.dilation, self.groups)
        return self._function("conv")(
            x, self.weight, self.bias, *options, algorithm=self._algorithm
        )


class _ConvTranspose(_Layer):
    def _run(self, x: Tensor, output_size: list[int] | None = None) -> Tensor:
        extra = self._output_padding(
            x, output_size, self.stride, self.padding, self.kernel_size, self._rank, self.dilation
        )
        options = (self.stride, self.padding, extra, self.groups, self.dilation)
        function = self._function("conv_transpose")
        return function(x, self.weight, self.bias, *options, algorithm=self._algorithm)


class _Pool(_Layer):
    def _takes(self, x: Tensor) -> bool:
        # With no batch axis, PyTorch has other rules for the strides of the result.
        # Autocast widens a volume to float32 before it is pooled.
        is_cast = self._rank == 3 and x.dtype != torch.float32 and bool(tensors.autocast_type())
        return super()._takes(x) and x.ndim == self._rank + 2 and not is_cast


class _MaxPool(_Pool):
    def _run(self, x: Tensor) -> Any:
        window = (self.kernel_size, self.stride, self.padding, self.dilation)
        return self._function("max_pool")(x, *window, self.ceil_mode, self.return_indices)


class _AvgPool(_Pool):
    def _run(self, x: Tensor) -> Tensor | None:
        if getattr(self, "divisor_override", None):
            return None
        window = (self.kernel_size, self.stride, self.padding)
        return self._function("avg_pool")(x, *window, self.ceil_mode, self.count_include_pad)


class _AdaptiveAvgPool(_Pool):
    def _run(self, x: Tensor) -> Tensor | None:
        sizes = self.output_size
        if any(size != 1 for size in (sizes if isinstance(sizes, list | tuple) else [sizes])):
            return None
        kernel, ones = list(x.shape[2:]), [1] * self._rank
        return ops.avg_pool(x, "window", kernel, kernel, [0] * self._rank, ones, False)


class _Linear(_Layer):
    def _run(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


def _forward(original: Any) -> Any:
    # TorchScript reads the source of the wrapped function, and finds the name F in this module.
    @functools.wraps(original.forward)
    def forward(self: _Layer, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = self._run(input, *args, **kwargs) if self._takes(input) else None
        return original.forward(self, input, *args, **kwargs) if result is None else result

    return forward


def _replacement(kind: type, rank: int) -> tuple[type, type]:
    name = kind.__name__[1:] + f"{rank}d" * bool(rank)
    original = getattr(nn, name)
    # Under its name in this module, so that a converted model can be pickled.
    members = {"_rank": rank, "__module__": __name__, "forward": _forward(original)}
    globals()[name] = type(name, (kind, original), members)
    return original, globals()[name]


_KINDS = (_Conv, _ConvTranspose, _MaxPool, _AvgPool, _AdaptiveAvgPool)
_REPLACEMENTS = dict(
    [_replacement(_Linear, 0), *(_replacement(kind, rank) for kind in _KINDS for rank in (1, 2, 3))]
)

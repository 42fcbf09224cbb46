"""`convert`, and the layers that it puts in place of PyTorch's.

Each is a subclass of the layer that it replaces, and differs only in `forward`.
"""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from hlprims.torch import functional

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model) -> Model:
    """Make a model's convolutions, pooling and linear layers run on hlprims, and return it.

    The model is changed in place. Its parameters, hooks and state dict stay as they are, so an
    optimiser that was made earlier still works. Subclasses of PyTorch's layers are left alone.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        if type(module) in _REPLACEMENTS:
            module.__class__ = _REPLACEMENTS[type(module)]
    return model


class _Layer(nn.Module):
    """Takes what the kernels can, and passes any other input to PyTorch's own layer."""

    _rank = 0

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        ours = input.dtype == torch.float32 and input.device.type == "cpu"
        ours = ours and input.layout == torch.strided and not input.is_nested
        # An exported graph should hold PyTorch's operations, which `optimize` and others know.
        if ours and not (torch.is_autocast_enabled("cpu") or torch.compiler.is_exporting()):
            result = self._run(input, *args, **kwargs)
            if result is not None:
                return result
        return super().forward(input, *args, **kwargs)

    def _function(self, name: str) -> Any:
        return getattr(functional, f"{name}{self._rank}d")

    def _get_name(self) -> str:
        return f"hlprims.{type(self).__name__}"


class _Conv(_Layer):
    def _run(self, x: Tensor) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            x = nn.functional.pad(x, self._reversed_padding_repeated_twice, self.padding_mode)
            padding = 0
        options = (self.stride, padding, self.dilation, self.groups)
        return self._function("conv")(x, self.weight, self.bias, *options)


class _ConvTranspose(_Layer):
    def _run(self, x: Tensor, output_size: list[int] | None = None) -> Tensor:
        extra = self._output_padding(
            x, output_size, self.stride, self.padding, self.kernel_size, self._rank, self.dilation
        )
        options = (self.stride, self.padding, extra, self.groups, self.dilation)
        return self._function("conv_transpose")(x, self.weight, self.bias, *options)


class _MaxPool(_Layer):
    def _run(self, x: Tensor) -> Any:
        window = (self.kernel_size, self.stride, self.padding, self.dilation)
        return self._function("max_pool")(x, *window, self.ceil_mode, self.return_indices)


class _AvgPool(_Layer):
    def _run(self, x: Tensor) -> Tensor | None:
        if getattr(self, "divisor_override", None):
            return None
        window = (self.kernel_size, self.stride, self.padding)
        return self._function("avg_pool")(x, *window, self.ceil_mode, self.count_include_pad)


class _AdaptiveAvgPool(_Layer):
    def _run(self, x: Tensor) -> Tensor | None:
        sizes = self.output_size
        if any(size != 1 for size in (sizes if isinstance(sizes, list | tuple) else [sizes])):
            return None
        return self._function("avg_pool")(x, x.shape[-self._rank :])


class _Linear(_Layer):
    def _run(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


def _replacement(kind: type, rank: int) -> tuple[type, type]:
    name = kind.__name__[1:] + f"{rank}d" * bool(rank)
    original = getattr(nn, name)
    # Under its name in this module, so that a converted model can be pickled.
    globals()[name] = type(name, (kind, original), {"_rank": rank, "__module__": __name__})
    return original, globals()[name]


_KINDS = (_Conv, _ConvTranspose, _MaxPool, _AvgPool, _AdaptiveAvgPool)
_REPLACEMENTS = dict(
    [_replacement(_Linear, 0), *(_replacement(kind, rank) for kind in _KINDS for rank in (1, 2, 3))]
)

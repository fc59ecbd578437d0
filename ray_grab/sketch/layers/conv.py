"""Convolutions, as linear layers on patches."""

import math

import torch
from torch import Tensor, nn

from ..factors import Factors, Lookup
from .registry import Inputs, has_bias, register_layer

Conv = nn.Conv1d | nn.Conv2d | nn.Conv3d

# Past this many patch values in a row, only every n-th line of the output is used.
_MAX_PATCH_VALUES = 2**19


def _is_wide(layer: Conv) -> bool:
    """Cutting patches is cheap beside a convolution only if it has many filters."""
    return layer.groups == 1 and layer.out_channels >= 256


def _patches(layer: Conv, x: Tensor) -> Tensor:
    """A view `[rows, *positions, *kernel, channels]`. With the channels last, it is quick to copy."""
    reaches = [gap * (size - 1) for gap, size in zip(layer.dilation, layer.kernel_size, strict=True)]
    if isinstance(layer.padding, str):
        totals = reaches if layer.padding == "same" else [0] * len(reaches)
    else:
        totals = [2 * side for side in layer.padding]
    sides = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
    x = nn.functional.pad(x, sides, "constant" if layer.padding_mode == "zeros" else layer.padding_mode)
    x = x.movedim(1, -1).contiguous()
    for axis, (reach, stride, gap) in enumerate(zip(reaches, layer.stride, layer.dilation, strict=True)):
        x = x.unfold(1 + axis, reach + 1, stride)[..., ::gap]
    return x.movedim(1 + len(reaches), -1)


@register_layer(nn.Conv1d, nn.Conv2d, nn.Conv3d, cheap=_is_wide)
def conv(layer: Conv, inputs: Inputs, grad: Tensor) -> Factors | None:
    axes = len(layer.kernel_size)
    if grad.ndim != axes + 2:
        return None
    patches = _patches(layer, inputs[0].to(grad.dtype))
    stride = math.ceil(math.prod(patches.shape[1:]) / _MAX_PATCH_VALUES)
    rows, groups = len(grad), layer.groups
    left = grad[:, :, ::stride].flatten(2)
    right = patches[:, ::stride].reshape(rows, left.shape[2], -1)
    if groups == 1:
        return Factors(left.transpose(1, 2), right, has_bias(layer), axis=0)
    # Groups share no inputs, so the gradient has no such factors. It is small: form it, filter by filter.
    left, right = left.unflatten(1, (groups, -1)), right.unflatten(2, (-1, groups, layer.in_channels // groups))
    gradient = torch.einsum("ngot,ntkgi->ngoki", left, right).flatten(3).flatten(1, 2)
    filters = torch.arange(layer.out_channels, device=grad.device).expand(rows, -1)
    return Factors(Lookup.of(filters, layer.out_channels), gradient, axis=0)

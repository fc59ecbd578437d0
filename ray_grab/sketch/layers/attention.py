"""`nn.MultiheadAttention`, through its output projection.

The module calls no sublayer, so no hook sees the projection's input a. Its output less the bias is W a,
which gives the per-example gradient of W multiplied by W.T: as good a thing to project as the gradient.
"""

from typing import Any

from torch import Tensor, nn

from ..factors import Factors
from .registry import Inputs, has_bias, register_layer


def _unbiased_output(layer: nn.MultiheadAttention, args: Inputs, kwargs: dict[str, Any], output: Tensor) -> Inputs:
    bias = layer.out_proj.bias
    return (output.detach().clone() if bias is None else output.detach() - bias.detach(),)


@register_layer(nn.MultiheadAttention, weight="out_proj.weight", keep=_unbiased_output)
def attention(layer: nn.MultiheadAttention, inputs: Inputs, grad: Tensor) -> Factors | None:
    if grad.ndim != 3:
        return None
    return Factors(grad, inputs[0], has_bias(layer.out_proj), axis=0 if layer.batch_first else 1)

"""Linear layers, on inputs of any rank."""

from torch import Tensor, nn

from ..factors import Factors
from .registry import Inputs, has_bias, register_layer


# Hugging Face's Conv1D stores the transposed weight, which only renames the sketch's coordinates.
@register_layer(nn.Linear, "transformers.pytorch_utils.Conv1D")
def linear(layer: nn.Module, inputs: Inputs, grad: Tensor) -> Factors:
    return Factors(grad, inputs[0], has_bias(layer))

"""Which rule gives the gradient factors of which layer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..factors import Factors

Inputs = tuple[Any, ...]
FactorFn = Callable[[Any, Inputs, Tensor], Factors | None]


def _inputs(layer: nn.Module, args: Inputs, kwargs: dict[str, Any], output: Tensor) -> Inputs:
    return (*args, *kwargs.values())


@dataclass(frozen=True)
class LayerRule:
    factors: FactorFn
    weight: str
    keep: Callable[[Any, Inputs, dict[str, Any], Tensor], Inputs]
    cheap: Callable[[Any], bool]


_RULES: dict[type | str, LayerRule] = {}


def register_layer(
    *kinds: type[nn.Module] | str,
    weight: str = "weight",
    keep: Callable[[Any, Inputs, dict[str, Any], Tensor], Inputs] = _inputs,
    cheap: Callable[[Any], bool] = lambda layer: True,
) -> Callable[[FactorFn], FactorFn]:
    """Decorate a function `(layer, inputs, output_grad) -> Factors | None` to teach `watch` a layer.

    Args:
        kinds: Layer classes, or their qualified names. Subclasses that keep `forward` are covered.
        weight: The attribute that holds the weight. Layers that share a weight are summed.
        keep: `(layer, args, kwargs, output)` to the tensors that the function gets as `inputs`.
        cheap: Whether a layer is cheap enough to watch when others are on offer.
    """

    def register(factors: FactorFn) -> FactorFn:
        _RULES.update(dict.fromkeys(kinds, LayerRule(factors, weight, keep, cheap)))
        return factors

    return register


def rule_for(layer: nn.Module) -> LayerRule | None:
    for kind in type(layer).__mro__:
        rule = _RULES.get(kind) or _RULES.get(f"{kind.__module__}.{kind.__qualname__}")
        if rule is not None or "forward" in vars(kind):
            return rule
    return None


def has_bias(layer: Any) -> bool:
    return layer.bias is not None and layer.bias.requires_grad

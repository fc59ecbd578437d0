"""Which layers to watch, and how often: both from the model's shape, never from the clock."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
import torch.distributed as dist
from torch import nn

from .bases import WIDTH
from .factors import Factors, Lookup
from .layers import LayerRule, rule_for

MAX_WEIGHTS = 4
_SMALL_MODEL, _SHALLOW_MODEL = 2**21, 6  # parameters, layers


@dataclass(frozen=True)
class Choice:
    layer: nn.Module
    rule: LayerRule
    slot: int  # layers that share a weight share a slot


def choose(model: nn.Module, layers: Iterable[str | nn.Module] | str | None) -> list[Choice]:
    """By default a few weights, evenly spaced and ending with the last."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"watch() takes a torch.nn.Module, got {type(model).__name__}.")
    by_weight: dict[int, list[tuple[nn.Module, LayerRule]]] = {}
    wanted = None if layers is None or layers == "all" else _named(model, layers)
    # Attention reads its output projection's weight without calling that layer.
    uncalled = {layer.out_proj for layer in model.modules() if isinstance(layer, nn.MultiheadAttention)}
    for layer in model.modules():
        rule = rule_for(layer)
        if rule is None or layer in uncalled or (wanted is not None and layer not in wanted):
            continue
        weight = _weight(layer, rule)
        if weight is not None:
            key = id(weight)
            by_weight[key] = [*by_weight.pop(key, []), (layer, rule)]
    groups = list(by_weight.values())
    if not groups:
        raise ValueError(
            f"{type(model).__name__} has no trainable layer that can be sketched among those asked for. "
            "Built in are Linear, Conv, Embedding, EmbeddingBag and MultiheadAttention. Add a rule with "
            "register_layer, call report_sketches, or use balance='random'."
        )
    if layers is None:
        groups = [group for group in groups if group[0][1].cheap(group[0][0])] or groups[-1:]
        picks = np.linspace(len(groups) - 1, 0, min(MAX_WEIGHTS, len(groups))).round().astype(int)
        groups = [groups[pick] for pick in picks[::-1]]
    return [Choice(layer, rule, slot) for slot, group in enumerate(groups) for layer, rule in group]


def favourite(slots: int, model: nn.Module) -> int | None:
    """In a small model, where each hook weighs most, the last hidden layer orders nearly as well as all do."""
    small = sum(parameter.numel() for parameter in model.parameters()) <= _SMALL_MODEL
    layers = sum(rule_for(layer) is not None for layer in model.modules())
    return slots - 2 if small and slots >= 3 and layers <= _SHALLOW_MODEL else None


def _weight(layer: nn.Module, rule: LayerRule) -> object | None:
    """What identifies the layer's weight, or None if it is frozen."""
    if nn.utils.parametrize.is_parametrized(layer):
        # Reading such a weight runs code, which for spectral norm updates a buffer.
        return layer if any(parameter.requires_grad for parameter in layer.parameters()) else None
    weight = attrgetter(rule.weight)(layer)
    return weight if weight.requires_grad else None


def _named(model: nn.Module, layers: Iterable[str | nn.Module] | str) -> set[nn.Module]:
    """The named modules and all inside them. A name may leave out the prefixes that wrappers add."""
    found: set[nn.Module] = set()
    for wanted in [layers] if isinstance(layers, str) else layers:
        matches = [
            module
            for name, module in model.named_modules()
            if module is wanted or (isinstance(wanted, str) and f".{name}".endswith(f".{wanted}"))
        ]
        if not matches:
            raise ValueError(f"The model has no layer {wanted!r}. See model.named_modules() for the names.")
        found.update(inner for module in matches for inner in module.modules())
    return found


@dataclass
class Work:
    """What one step costs, counted from the shapes that the hooks saw."""

    rows: int = 0
    calls: int = 0
    weights: int = 0  # entries of the watched weights
    layer_flops: int = 0
    sketch_flops: int = 0

    def add(self, factors: Factors) -> None:
        *lead, outputs = factors.left.shape
        inputs = factors.right.shape[-1]
        self.rows, self.calls, self.weights = lead[0], self.calls + 1, self.weights + outputs * inputs
        if isinstance(factors.left, Lookup):
            outputs = 1
        self.layer_flops += 6 * math.prod(lead) * outputs * inputs
        self.sketch_flops += 2 * math.prod(lead) * (outputs + inputs + WIDTH) * WIDTH


def sketch_interval(model: nn.Module, work: Work, dim: int, on_cpu: bool) -> int:
    """Epochs between fresh sketches: more of them, the larger the share of a step that sketching takes.

    The constants are rough microseconds on current hardware.
    """
    parameters = list(model.parameters())
    size = sum(parameter.numel() for parameter in parameters)
    flops_per_us = 1e5 if on_cpu else 2e7
    model_flops = work.layer_flops * max(size / max(work.weights, 1), 1)
    step = 100 + 25 * len(parameters) + (model_flops + 40 * size) / flops_per_us
    if dist.is_initialized() and dist.get_world_size() > 1:
        step += 700 + size / 250 if on_cpu else 100  # the all-reduce
    sketch = (20 if on_cpu else 60) * (work.calls + 2) + work.rows * dim / 300 + 2 * work.sketch_flops / flops_per_us
    return 1 + sum(sketch / step > share for share in (0.04, 0.1, 0.4))

"""Embeddings, as linear layers on one-hot vectors."""

from typing import Any

import torch
from torch import Tensor, nn

from ..factors import Factors, Lookup
from .registry import Inputs, register_layer

# Larger tables are folded onto this many lines, so that their bases stay small.
_MAX_LINES = 2**18


def _weights(layer: nn.Embedding | nn.EmbeddingBag, ids: Tensor) -> Tensor:
    return (ids != (-1 if layer.padding_idx is None else layer.padding_idx)).float()


@register_layer(nn.Embedding)
def embedding(layer: nn.Embedding, inputs: Inputs, grad: Tensor) -> Factors:
    ids, lines = inputs[0], min(layer.num_embeddings, _MAX_LINES)
    return Factors(Lookup.of(ids % lines, lines, _weights(layer, ids)), grad)


def _bag_inputs(layer: nn.Module, args: Inputs, kwargs: dict[str, Any], output: Tensor) -> Inputs:
    return (*args, *(kwargs.get(name) for name in ("input", "offsets", "per_sample_weights")[len(args) :]))


@register_layer(nn.EmbeddingBag, keep=_bag_inputs)
def embedding_bag(layer: nn.EmbeddingBag, inputs: Inputs, grad: Tensor) -> Factors | None:
    if layer.mode == "max":
        return None
    given, offsets, scales = inputs
    ids, lines = given.flatten(), min(layer.num_embeddings, _MAX_LINES)
    index = torch.arange(len(ids), device=ids.device)
    bags = index // given.shape[1] if given.ndim == 2 else torch.searchsorted(offsets, index, right=True) - 1
    weights = _weights(layer, ids) * (bags < len(grad))
    bags = bags.clamp(max=len(grad) - 1)
    if layer.mode == "mean":
        weights = weights / weights.new_zeros(len(grad)).index_add_(0, bags, weights).clamp(min=1)[bags]
    elif scales is not None:
        weights = weights * scales.flatten().float()
    return Factors(Lookup(ids % lines, weights, bags, (len(grad), lines)), grad)

"""A weight's per-example gradient as a sum of outer products, which is never formed."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Lookup:
    """Stands for one-hot vectors of length `shape[-1]`, weighted and added up at their `places`."""

    ids: Tensor
    weights: Tensor
    places: Tensor  # for each id, its flat index into `shape[:-1]`
    shape: tuple[int, ...]

    @classmethod
    def of(cls, ids: Tensor, size: int, weights: Tensor | None = None) -> "Lookup":
        """One vector for each id."""
        weights = torch.ones(ids.shape, device=ids.device) if weights is None else weights
        places = torch.arange(ids.numel(), device=ids.device)
        return cls(ids.flatten(), weights.flatten().float(), places, (*ids.shape, size))

    def transpose(self, first: int, second: int) -> "Lookup":
        assert (first, second) == (0, 1)
        outer, inner, rest = *self.shape[:2], torch.Size(self.shape[2:-1]).numel()
        pair, within = self.places // rest, self.places % rest
        places = (pair % inner * outer + pair // inner) * rest + within
        return replace(self, places=places, shape=(inner, outer, *self.shape[2:]))


Factor = Tensor | Lookup


class Factors(NamedTuple):
    """A row's gradient of `weight[i, j]` is the sum over its positions of `left[..., i] * right[..., j]`.

    Both have the same leading axes. `axis` says which one is the batch, if the layer knows. With `bias`,
    the layer adds a trainable vector whose gradient is the sum of `left`.
    """

    left: Factor
    right: Factor
    bias: bool = False
    axis: int | None = None


def project(factor: Factor, basis: Tensor) -> Tensor:
    """`factor @ basis` as float32 `[rows, positions, k]`."""
    if isinstance(factor, Lookup):
        product = basis.new_zeros(torch.Size(factor.shape[:-1]).numel(), basis.shape[1])
        product.index_add_(0, factor.places, basis[factor.ids] * factor.weights[:, None])
    else:
        product = (factor @ basis.to(factor.dtype)).float()
    return product.reshape(factor.shape[0], -1, basis.shape[1])


def transposed_product(factor: Factor, other: Tensor) -> Tensor:
    """`factor.T @ other`, summed over the rows and positions of `other`, which may lack the last rows."""
    flat = other.flatten(0, 1)
    if isinstance(factor, Lookup):
        weights = factor.weights * (factor.places < len(flat))
        terms = flat[factor.places.clamp(max=len(flat) - 1)] * weights[:, None]
        return flat.new_zeros(factor.shape[-1], flat.shape[1]).index_add_(0, factor.ids, terms)
    return factor[: len(other)].reshape(len(flat), -1).float().T @ flat

"""Which forward pass a layer's call is part of."""

import threading
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from . import origin
from .ledger import Claim, Ledger
from .tile import Entry

_AUTOGRAD = ModuleTracker()


@dataclass(eq=False, slots=True)
class Forward:
    """One forward pass."""

    forwards: "Forwards"
    claim: Claim
    # Set if sequences are exactly as long as the batch: the identities of the model's inputs.
    square_inputs: set[int] | None
    tangled: bool  # if a checkpoint runs layers again, it may be doing so for an earlier forward pass
    postponed: bool = False  # layers ran without gradients, and a checkpoint may run them again
    has_gradient: bool = False
    scale: Tensor | float = 1.0  # undoes the scaling of the loss
    entry: Entry | None = None  # its place in a tile, while that is open


class Forwards:
    """A forward pass begins when the model is called or, failing that, with the first watched layer."""

    def __init__(self, ledger: Ledger, time_major: bool) -> None:
        self.ledger = ledger
        self._time_major = time_major
        self.current: Forward | None = None
        self.thread: int | None = None  # that runs the model
        self._delivered = 0  # batches, when the current one began

    def begin(self, inputs: Any) -> None:
        self.thread = threading.get_ident()
        tensors = list(origin.tensors(inputs))
        before, claim = self.current, self.ledger.claim(tensors)
        self.current, self._delivered = None, len(self.ledger.batches)
        # In a time-major model, what looks like some of the rows may be some of the positions.
        if claim is None or (self._time_major and claim.rows != self.ledger.batches[claim.step][1]):
            return
        square = None
        for tensor in tensors:
            if tensor.ndim > 1 and tensor.size(1) == claim.rows == tensor.size(0):
                square = {id(origin.base_of(each)) for each in tensors}
        tangled = before is not None and before.postponed and not before.has_gradient
        self.current = Forward(self, claim, square, tangled)

    def postpone(self) -> None:
        if self.current is not None:
            self.current.postponed = True

    def enter(self, layer: nn.Module, inputs: tuple[Any, ...]) -> Forward | None:
        """The forward pass of this call, or None if the call is to be ignored."""
        forward = self.current
        if _AUTOGRAD.is_bw:
            if forward is not None:
                forward.postponed = False
                forward = None if forward.tangled else forward
        elif self._delivered != len(self.ledger.batches) or (forward is not None and forward.has_gradient):
            self.begin(inputs)
            forward = self.current
        if forward is None or forward.square_inputs is None or not isinstance(layer, nn.Embedding):
            return forward
        # Shapes cannot tell a lookup of arange(length) from one with an id for each row.
        return forward if id(origin.base_of(inputs[0])) in forward.square_inputs else None

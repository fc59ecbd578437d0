"""The hooks on a model. They only read, so gradients, buffers and random state stay as they were."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch.utils.hooks import RemovableHandle

from . import compiled, sharded, tracing
from .choice import Choice

Receipt = Callable[[Tensor], None]  # takes the gradient of a call's output

_MAX_TICKETS = 256
_serials = itertools.count()


class Listener(Protocol):
    looking: bool

    def on_model(self, inputs: Any) -> None: ...

    def on_layer(self, choice: Choice, inputs: tuple[Any, ...], output: Tensor, tracked: bool) -> Receipt | None: ...


class Inert:
    """What a hook becomes when its model is copied or pickled: the copy is not watched."""

    def __call__(self, *_: Any) -> None:
        return None


class Hook:
    def __init__(self, listener: Any) -> None:
        self._listener = listener

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Inert, ()


class ModelHook(Hook):
    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling() and self._listener.looking:
            with tracing.untraced():
                self._listener.on_model((*args, *kwargs.values()))


class LayerHook(Hook):
    def __init__(self, listener: Listener, choice: Choice) -> None:
        super().__init__(listener)
        self._choice, self._key = choice, next(_serials)
        self._tickets: dict[int, Receipt] = {}
        compiled.listeners[self._key] = self

    def __call__(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        output = result[0] if isinstance(result, tuple) else result
        if torch.compiler.is_compiling():
            # In torch 2.11, is_exporting() is true in all compiled code.
            if not output.requires_grad or torch.compiler._is_exporting_flag or sharded.is_distributed(output):
                return None
            output = compiled.tap(self._key, self._choice.rule.keep(layer, args, kwargs, output), output)
            return (output, *result[1:]) if isinstance(result, tuple) else output
        if not self._listener.looking:
            return None
        with tracing.untraced():
            inputs = self._choice.rule.keep(layer, args, kwargs, output)
            seen, base, view = output, output._base, None
            if sharded.is_distributed(output):
                seen, parts, base = sharded.local(output, partial=True), tuple(map(sharded.local, inputs)), None
                if seen is None or any(part is None and x is not None for part, x in zip(parts, inputs, strict=True)):
                    return None
                inputs = parts
            receipt = self._listener.on_layer(self._choice, inputs, seen, output.grad_fn is not None)
            if receipt is not None:
                # Writing to a view in place, as ReLU may, cuts the view's own node out of the graph.
                if base is not None and base.numel() == output.numel() and base.is_contiguous() and base.grad_fn:
                    output, view = base, (output.shape, output.stride())
                output.grad_fn.register_prehook(partial(_on_gradient, receipt, output.output_nr, view))
        return None

    def ticket(self, inputs: tuple[Tensor | None, ...], output: Tensor) -> int:
        """A number that compiled code carries from the forward pass to the backward pass."""
        receipt = self._listener.on_layer(self._choice, inputs, output, True) if self._listener.looking else None
        if receipt is None:
            return -1
        self._tickets[ticket := next(_serials)] = receipt
        if len(self._tickets) > _MAX_TICKETS:
            del self._tickets[next(iter(self._tickets))]
        return ticket

    def redeem(self, ticket: int, grad: Tensor) -> None:
        if (receipt := self._tickets.pop(ticket, None)) is not None:
            receipt(grad)


def _on_gradient(receipt: Receipt, index: int, view: Any, grads: tuple[Tensor | None, ...]) -> None:
    grad = sharded.local(grads[index])
    # Gradients that are themselves differentiated belong to a penalty, not to the update.
    if grad is not None and not torch.is_grad_enabled():
        receipt(grad if view is None else grad.contiguous().as_strided(*view))


class Switch:
    """Takes hooks off for the steps that need none: even one that returns at once slows a small model.

    Compiled code keeps the hooks that it was traced with, so they stay on once anything has been compiled.
    """

    def __init__(self, registrations: list[Callable[[], RemovableHandle]]) -> None:
        self._registrations = registrations
        self._handles: list[RemovableHandle] = []
        self._graphs, self._graphs_when_off = self._compiled(), -1
        self.on()

    @staticmethod
    def _compiled() -> int:
        return counters["stats"]["unique_graphs"]

    def on(self) -> None:
        if not self._handles:
            self._handles = [register() for register in self._registrations]
            if self._graphs_when_off != self._compiled():
                torch.compiler.reset()  # code that was compiled without the hooks would never call them
                tracing.follow()

    def off(self, for_good: bool = False) -> None:
        if self._handles and (for_good or self._graphs == self._compiled()):
            while self._handles:
                self._handles.pop().remove()
            self._graphs_when_off = self._compiled()

"""The hooks on a model. They only read, so gradients, buffers and random state stay as they were."""

from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from . import compiled, origin
from .choice import Choice
from .forwards import Forward, Forwards

_MAX_TICKETS = 256


class Receiver(Protocol):
    def following(self) -> Forwards | None: ...

    def receive(self, forward: Forward, choice: Choice, inputs: tuple[Any, ...], grad: Tensor) -> None: ...


class Inert:
    """What a hook becomes when its model is copied or pickled: the copy is not watched."""

    def __call__(self, *_: Any) -> None:
        return None


class _Hook:
    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Inert, ()


class ModelHook(_Hook):
    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        forwards = self._receiver.following()
        if forwards is not None:
            forwards.begin((*args, *kwargs.values()))


class LayerHook(_Hook):
    def __init__(self, receiver: Receiver, choice: Choice) -> None:
        self._receiver, self._choice = receiver, choice
        self._key = next(origin.serials)
        self._tickets: dict[int, Forward] = {}
        compiled.listeners[self._key] = self

    def __call__(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._trace(layer, args, kwargs, result)
        forwards = self._receiver.following()
        if forwards is None:
            return None
        output = result[0] if isinstance(result, tuple) else result
        if output.grad_fn is None:
            forwards.postpone()
            return None
        inputs = self._choice.rule.keep(layer, args, kwargs, output)
        forward = forwards.enter(layer, inputs)
        if forward is None:
            return None
        base, view = output._base, None
        # Writing to a view in place, as ReLU may, cuts the view's own node out of the graph.
        if base is not None and base.numel() == output.numel() and base.is_contiguous() and base.grad_fn:
            output, view = base, (output.shape, output.stride())
        output.grad_fn.register_prehook(partial(self._on_gradient, forward, inputs, output.output_nr, view))
        return None

    def _on_gradient(
        self, forward: Forward, inputs: tuple[Any, ...], index: int, view: Any, grads: tuple[Tensor | None, ...]
    ) -> None:
        grad = grads[index]
        # Gradients that are themselves differentiated belong to a penalty, not to the update.
        if grad is None or torch.is_grad_enabled():
            return
        if view is not None:
            grad = grad.contiguous().as_strided(*view)
        self._receiver.receive(forward, self._choice, inputs, grad)

    def _trace(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        output = result[0] if isinstance(result, tuple) else result
        if not output.requires_grad or torch.compiler.is_exporting():
            return None
        output = compiled.tap(self._key, self._choice.rule.keep(layer, args, kwargs, output), output)
        return (output, *result[1:]) if isinstance(result, tuple) else output

    def ticket(self, inputs: list[Tensor]) -> int:
        """A number that compiled code carries from the forward pass to the backward pass."""
        forwards = self._receiver.following()
        forward = forwards.enter(self._choice.layer, tuple(inputs)) if forwards else None
        if forward is None:
            return -1
        ticket = next(origin.serials)
        self._tickets[ticket] = forward
        if len(self._tickets) > _MAX_TICKETS:
            del self._tickets[next(iter(self._tickets))]
        return ticket

    def redeem(self, ticket: int, inputs: tuple[Tensor | None, ...], grad: Tensor) -> None:
        forward = self._tickets.pop(ticket, None)
        if forward is not None:
            # Compiled code reuses its buffers, and a flat gradient is kept past this step.
            self._receiver.receive(forward, self._choice, inputs, grad.clone() if grad.ndim == 2 else grad)

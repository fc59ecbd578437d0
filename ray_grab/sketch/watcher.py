"""Follows a model through a pass, and hands out its rows' sketches."""

import threading
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..order.checks import whole
from ..order.sketches import MAX_DIM
from . import axes
from .choice import Choice, Work, choose, favourite, sketch_interval
from .forwards import Forward, Forwards
from .hooks import LayerHook, ModelHook
from .ledger import Claim, Ledger
from .rigging import Registration, Rigging
from .roster import Roster
from .scaling import Unscaler
from .sketcher import Sketcher

_MODEL = -1  # the key of the hook on the model itself


class Watcher:
    """Sketches a model's per-example gradients until `remove()` is called.

    Args:
        model: Plain, or wrapped by DDP, FSDP or `torch.compile`.
        layers: Modules or their names, or `"all"`. By default one to four weights, chosen by cost.
        dim: Coordinates in a sketch, and bytes kept for each row. By default 512, or less for many rows
            or few layers.
        every: Epochs from one set of fresh sketches to the next. By default 1 to 4, chosen by cost.
        reduction: Whether the loss is the `"mean"` or the `"sum"` over a batch's rows.
        batch_first: Whether activations have the batch on their first axis, where shapes cannot tell.
        scaler: The loop's `GradScaler`. Under float16 it is found without being named.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        layers: Iterable[str | nn.Module] | str | None = None,
        dim: int | None = None,
        every: int | None = None,
        reduction: Literal["mean", "sum"] = "mean",
        batch_first: bool | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        self.dim = None if dim is None else whole("dim", dim)
        if self.dim is not None and self.dim > MAX_DIM:
            raise ValueError(f"dim may be at most {MAX_DIM}, got {dim}.")
        self.attached = True
        self._every = None if every is None else whole("every", every)
        self._model, self._batch_first = model, batch_first
        self._unscaler = Unscaler(reduction, scaler)
        self._forwards: Forwards | None = None
        self._fresh, self._sampled = False, range(0)
        self._device = torch.device("cpu")
        self._work = Work()
        self._measured: Claim | None = None
        self._time_major = any(getattr(module, "batch_first", True) is False for module in model.modules())
        registrations = self._hooks(layers)
        self.slots = len(registrations)
        self._favourite = favourite(self.slots, model) if layers is None else None
        registrations[_MODEL] = [partial(model.register_forward_pre_hook, ModelHook(self), with_kwargs=True)]
        self._rigging = Rigging(registrations)

    def _hooks(self, layers: Iterable[str | nn.Module] | str | None) -> dict[int, list[Registration]]:
        """How to register each slot's hooks."""
        hooks: dict[int, list[Registration]] = {}
        for choice in choose(self._model, layers):
            # First in line, because another hook may replace the layer's output.
            register = partial(choice.layer.register_forward_hook, with_kwargs=True, prepend=True)
            hooks.setdefault(choice.slot, []).append(partial(register, LayerHook(self, choice)))
        return hooks

    @property
    def useful_dim(self) -> int:
        """One or two weights have few directions that matter, and a short sketch is cheaper."""
        return 64 << min(self.slots, 10)

    def remove(self) -> None:
        """Take the hooks off the model."""
        self._rigging.take_off()
        self.attached = False
        self.stop()

    def start(self, ledger: Ledger, sketcher: Sketcher, fresh: bool, sampled: range) -> None:
        """Follow a pass. Its `sampled` steps go into the next bases; if `fresh`, all steps are sketched."""
        self._forwards = Forwards(ledger, self._time_major) if self.attached else None
        self.sketcher, self._fresh, self._sampled = sketcher, fresh, sampled
        self._roster = Roster(self.slots, self._favourite, sketcher.bases)
        self.next_step()

    def stop(self) -> None:
        self._forwards = None

    def next_step(self) -> None:
        """Called between steps."""
        self._roster.end_step()
        if self._forwards is not None:
            wanted = self._roster.hooked | {_MODEL} if self.following() else frozenset()
            # Taking a hook off while another thread runs the model could break that call.
            self._rigging.keep(wanted, may_remove=self._forwards.thread == threading.get_ident())

    def following(self) -> Forwards | None:
        """None while nothing is due and the loop's place is known without looking."""
        forwards = self._forwards
        if forwards is None or self._fresh:
            return forwards
        ledger = forwards.ledger
        return None if ledger.certain and ledger.trained and len(ledger.batches) - 1 not in self._sampled else forwards

    def receive(self, forward: Forward, choice: Choice, inputs: tuple[Any, ...], grad: Tensor) -> None:
        """Take one call of a layer, once the gradient of its output is known."""
        if self._open(forward, grad):
            self._roster.offer(choice.slot, partial(self._take, forward, choice, inputs, grad))

    def _take(self, forward: Forward, choice: Choice, inputs: tuple[Any, ...], grad: Tensor) -> bool:
        claim = forward.claim
        factors = choice.rule.factors(choice.layer, inputs, grad)
        layout = axes.Layout(claim.rows, claim.origin.step is not None, self._batch_first, self._time_major)
        factors = factors and axes.rows_first(factors, layout)
        if factors is None:
            return False
        if self._measured is None or self._measured is claim:
            self._measured = claim
            self._work.add(factors)
        if forward.entry is not None:
            self.sketcher.add(forward.entry, choice.slot, factors, grad.device)
        if claim.step in self._sampled:
            self.sketcher.sample(forward, choice.slot, factors, grad.device)
        return True

    def _open(self, forward: Forward, grad: Tensor) -> bool:
        """Note a forward pass's first gradient. Returns whether its gradients are wanted."""
        if self._forwards is None or forward.forwards is not self._forwards:
            return False
        wanted = self._fresh or forward.claim.step in self._sampled
        if not forward.has_gradient:
            forward.has_gradient = True
            self._forwards.ledger.credit(forward.claim)
            if wanted:
                forward.scale = self._unscaler.factor(forward.claim.rows, grad)
                self._device = grad.device
            if self._fresh:
                self.sketcher.admit(forward, grad.device)
        return wanted

    def interval(self) -> int | None:
        """Epochs between fresh sketches, once a step has been seen."""
        if self._every is not None or self._measured is None:
            return self._every
        return sketch_interval(self._model, self._work, self.sketcher.dim, self._device.type == "cpu")

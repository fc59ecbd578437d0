"""Putting the hooks on a model, and taking them off for the steps that need none."""

from collections.abc import Callable, Set

import torch
from torch._dynamo.utils import counters
from torch.utils.hooks import RemovableHandle

Registration = Callable[[], RemovableHandle]


def _graphs_compiled() -> int:
    return counters["stats"]["unique_graphs"]


class Rigging:
    """Even a hook that returns at once costs a small model a tenth of its step.

    Compiled code keeps the hooks that it was traced with, so hooks stay on once anything has been compiled.
    """

    def __init__(self, registrations: dict[int, list[Registration]]) -> None:
        self._registrations = registrations
        self._handles: dict[int, list[RemovableHandle]] = {}
        self._graphs = _graphs_compiled()
        self._graphs_when_off = -1
        self.keep(registrations.keys())

    def keep(self, keys: Set[int], may_remove: bool = False) -> None:
        """Have the hooks under `keys` on and, if that is safe, no others."""
        if keys == self._handles.keys():
            return
        if missing := keys - self._handles.keys():
            self._handles |= {key: [register() for register in self._registrations[key]] for key in missing}
            if self._graphs_when_off != _graphs_compiled():
                # Code that was compiled without the hooks would never call them.
                torch.compiler.reset()
                self._graphs_when_off = _graphs_compiled()
        if may_remove and self._graphs == _graphs_compiled():
            self.take_off(self._handles.keys() - keys)

    def take_off(self, keys: Set[int] | None = None) -> None:
        for key in list(self._handles) if keys is None else keys:
            for handle in self._handles.pop(key):
                handle.remove()
        self._graphs_when_off = _graphs_compiled()

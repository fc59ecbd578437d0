"""A rank's connection to the coordinator."""

import threading
import uuid
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import ray
from ray.exceptions import RayActorError, RayError

from ..epochs.lane import Lane
from ..epochs.outbox import Vectors, encode


class Link:
    def __init__(self, coordinator: Any, rank: int) -> None:
        self._coordinator, self._rank = coordinator, rank
        self._sender = Lane("sender", backlog=64)
        self._holders: WeakSet[threading.Thread] = WeakSet()

    def call(self, method: str, *args: Any) -> Any:
        try:
            return ray.get(getattr(self._coordinator, method).remote(*args))
        except RayActorError as error:
            raise RuntimeError(
                "The ray_grab coordinator died. With FailureConfig(max_failures=...), Ray Train restarts the "
                "run from its last checkpoint."
            ) from error

    def attend(self) -> None:
        """Have the coordinator count this rank as present until the calling thread, or its process, ends."""
        holder = threading.current_thread()
        if holder not in self._holders:
            self._holders.add(holder)
            threading.Thread(target=self._accompany, args=(holder,), daemon=True).start()

    def _accompany(self, holder: threading.Thread) -> None:
        name = uuid.uuid4().hex
        with suppress(RayError):
            lifeline = self._coordinator.lifetime.remote()
            ray.get(self._coordinator.attend.remote(self._rank, name, [lifeline]))
            if holder is not threading.main_thread():
                holder.join()
                ray.get(self._coordinator.leave.remote(self._rank, name))
            ray.get(lifeline)

    def send(self, parts: Vectors) -> None:
        """Encode and send sketches, off the training thread."""
        self._sender.post(lambda: self.call("record", *encode(parts)))

    def settle(self) -> None:
        """Wait until all sketches have arrived."""
        self._sender.settle()

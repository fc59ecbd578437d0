"""What the leader and the members tell each other."""

from dataclasses import dataclass, field
from typing import Any

from ..sketch.bases import Arrays

TIMEOUT_S = 1800.0  # for a rank that is alive but does not come, as in torch.distributed
STATE_TIMEOUT_S = 60.0  # rank 0's wait for the others to save or load, which they do at the same step


@dataclass(frozen=True)
class Briefing:
    """To a rank, as a pass begins."""

    epoch: int
    step: int  # at which the pass begins
    fresh: bool  # whether sketches are due
    sample_every: int  # steps between samples for the bases; 0 for none
    dim: int | None  # of the sketches so far
    default_dim: int
    bases: Arrays
    keeps_pace: bool
    moments: Arrays  # these two are from the checkpoint, if the pass resumes one
    fill: int


@dataclass(frozen=True)
class Report:
    """From a rank, at the end of a pass or for a checkpoint."""

    step: int
    trusted: bool = True
    keeps_pace: bool = False
    fill: int = 0  # rows in the tile that is being filled
    interval: int | None = None
    moments: Arrays = field(default_factory=dict)


@dataclass(frozen=True)
class Snapshot:
    """Saved state before it is sealed: JSON values and flat arrays."""

    header: dict[str, Any]
    arrays: Arrays

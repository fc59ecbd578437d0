"""Which axis of a layer's factors is the batch. Where shapes leave it open, the layer is skipped."""

from typing import NamedTuple

from .factors import Factors


class Layout(NamedTuple):
    """What is known of one forward pass."""

    rows: int
    traced: bool  # the input was a delivered tensor, so the number of rows is certain
    batch_first: bool | None  # as the user gave it
    time_major_parts: bool  # the model has modules with batch_first=False


def rows_first(factors: Factors, layout: Layout) -> Factors | None:
    lead = factors.left.shape[:-1]
    if not lead or lead != factors.right.shape[:-1] or 0 in lead:
        return None
    first, second = lead[0] == layout.rows, len(lead) > 1 and lead[1] == layout.rows
    if factors.axis is not None:
        first, second = first and factors.axis == 0, second and factors.axis == 1
    elif layout.batch_first is not None:
        first, second = first and (layout.batch_first or not second), second and not layout.batch_first
    elif layout.time_major_parts:
        first, second = first and not second, second and not first
    else:
        second = second and layout.traced and lead[0] > 1
    if first:
        return factors
    if second:
        return factors._replace(left=factors.left.transpose(0, 1), right=factors.right.transpose(0, 1))
    return None

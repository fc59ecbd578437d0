"""A member driven by hand, and the one-example-at-a-time oracle."""

import numpy as np
import torch

from ray_grab.epochs.member import Member
from ray_grab.epochs.messages import Briefing
from ray_grab.sketch import bases
from ray_grab.sketch.watcher import Watcher

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


class Rig:
    """Delivers batches to a watched model, and collects the sketches by position."""

    def __init__(self, model, learned=None, keeps_pace=False, **options):
        self.sketches, self.position, self.learned = {}, 0, learned or {}
        self.member = Member(0, True, self.receive)
        self.member.watch(Watcher(model, **{"dim": 256, "layers": "all", **options}))
        self.member.begin(Briefing(0, 0, True, 1, None, 256, self.learned, keeps_pace, {}, 0))

    def receive(self, parts):
        for positions, vectors in parts:
            self.sketches.update(zip(positions.tolist(), vectors, strict=True))

    def batches(self, *tensors, size):
        for start in range(0, len(tensors[0]), size):
            batch = [tensor[start : start + size].clone() for tensor in tensors]
            self.member.deliver(start, len(batch[0]), batch)
            yield batch
        self.member.ledger.exhausted = True

    def finish(self):
        self.report = self.member.finish()
        return self.sketches if self.report.trusted else {}

    def matrix(self):
        sketches = self.finish()
        return np.stack([sketches[position] for position in range(len(sketches))])


def project(gradients, learned=None, dim=256):
    """The sketch of whole gradients: a (weight, bias or None) pair for each slot."""
    sketch = np.zeros(dim)
    for slot, (weight, bias) in enumerate(gradients):
        weight = weight.movedim(1, -1).flatten(1).double().cpu().numpy()
        whole = np.column_stack([weight, np.zeros(len(weight)) if bias is None else bias.double().cpu().numpy()])
        left, right = (bases.basis(learned or {}, 0, slot, s, n) for s, n in zip(bases.SIDES, whole.shape, strict=True))
        (columns, i, j), weights = bases.coordinates(
            learned or {}, slot, len(gradients), dim, (left.shape[1], right.shape[1])
        )
        sketch[columns] = (left.T @ whole @ right)[i, j] * weights
    return sketch


def gradients_of(layer):
    bias = getattr(layer, "bias", None)
    weight = layer.weight.grad
    return weight.T if type(layer).__name__ == "Conv1D" else weight, None if bias is None else bias.grad


def oracle(model, layers, loss, tensors, learned=None, read=gradients_of):
    rows = []
    for row in range(len(tensors[0])):
        model.zero_grad()
        loss(*(tensor[row : row + 1] for tensor in tensors)).backward()
        rows.append(project([read(layer) for layer in layers], learned))
    model.zero_grad()
    return np.stack(rows)


def assert_close(actual, expected, tolerance=1e-3):
    assert actual.shape == expected.shape and np.abs(expected).max(axis=1).min() > 0
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < tolerance

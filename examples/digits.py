"""scikit-learn's 1,797 handwritten digits, for the examples that need nothing downloaded."""

import numpy as np
import ray.data
from sklearn.datasets import load_digits


def columns() -> dict[str, np.ndarray]:
    digits = load_digits()
    return {"x": (digits.data / 16).astype(np.float32), "y": digits.target}


def dataset() -> ray.data.Dataset:
    return ray.data.from_items([{"x": x, "y": y} for x, y in zip(*columns().values(), strict=True)])

"""Twenty faults at seeded random steps of one run. Too slow for CI: `python tests/soak.py [seed]`."""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

from local_ray import local_ray

# isort: split
import faults
import numpy as np

if __name__ == "__main__":
    rng = np.random.default_rng(int(sys.argv[1]) if len(sys.argv) > 1 else 0)
    steps = rng.choice(np.arange(1, 7 * 26), 20, replace=False).tolist()
    plan = dict(zip(steps, rng.choice(["worker", "coordinator", "store", "error"], 20).tolist(), strict=True))
    options = {"epochs": 8, "max_object_store_memory_fraction": 0.3}
    with (
        local_ray(log_to_driver=False),
        tempfile.TemporaryDirectory() as plain,
        tempfile.TemporaryDirectory() as faulty,
    ):
        expected, result = faults.fit(plain, {}, **options), faults.fit(faulty, plan, **options)
    assert (result["log"], result["weights"]) == (expected["log"], expected["weights"])
    print(f"Survived {len(plan)} faults with the same rows and weights: {dict(sorted(plan.items()))}")

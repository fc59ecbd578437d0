"""Run each as `python -m benchmarks.<name>`. They share their tasks and their Ray set-up with the examples."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

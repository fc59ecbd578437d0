"""Arguments and output that all benchmarks share."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd


def arguments(description: str | None, parts: list[str], **extra: Any) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="the parts to run")
    parser.add_argument("--data", type=Path, default=Path("data"), help="see doc/benchmarks.md for the files")
    parser.add_argument("--out", type=Path, default=Path("results"))
    for name, default in extra.items():
        if isinstance(default, bool):
            parser.add_argument(f"--{name}", action="store_true")
        else:
            many = isinstance(default, list)
            kind = type(default[0] if many else default)
            parser.add_argument(f"--{name}", type=kind, default=default, nargs="+" if many else None)
    args = parser.parse_args()
    args.data = args.data.resolve()
    args.out.mkdir(parents=True, exist_ok=True)
    return args


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def publish(rows: list[dict[str, Any]] | pd.DataFrame, file: Path) -> None:
    table = pd.DataFrame(rows)
    table.to_csv(file, index=False, float_format="%.4g")
    print(f"\n{file}\n{table.to_string(index=False, float_format='{:.4g}'.format)}", flush=True)

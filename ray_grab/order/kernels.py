"""Compiled inner loops of the balance rules. They release the GIL.

Numba's disk cache only notices changes to a function's own file, so kernels that call each other
stay together here.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

compiled = njit(cache=True, nogil=True)
_LOOK_AHEAD = 12


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, int32 = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(function, [builder.inttoptr(args[0], pointer), int32(0), int32(3), int32(1)])

    return types.void(types.intp), generate


@njit(inline="always")
def _fetch_row(codes: np.ndarray, scale: np.ndarray, version: np.ndarray, row: int) -> None:
    for offset in range(0, codes.strides[0], 64):
        _prefetch(np.intp(codes.ctypes.data) + row * codes.strides[0] + offset)  # type: ignore[call-arg]
    _prefetch(np.intp(scale.ctypes.data) + row * 4)  # type: ignore[call-arg]
    _prefetch(np.intp(version.ctypes.data) + row * 4)  # type: ignore[call-arg]


@njit(cache=True, nogil=True, fastmath={"reassoc"})
def _dot(a: np.ndarray, b: np.ndarray) -> float:
    # Summed in float64, so that the sign does not depend on the vector width of the processor.
    total = 0.0
    for j in range(len(a)):
        total += np.float64(a[j] * b[j])
    return total


@compiled
def describe(codes: np.ndarray, scale: np.ndarray, version: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each version's mean, and each row's squared distance from it. The last mean, of missing rows, is zero."""
    sums = np.zeros((version.max() + 2, codes.shape[1]))
    counts = np.zeros((len(sums), 1))
    for row in range(len(codes)):
        kind, factor = version[row], scale[row]
        for j in range(codes.shape[1]):
            sums[kind, j] += codes[row, j] * factor
        counts[kind, 0] += 1
    means = (sums / np.maximum(counts, 1.0)).astype(np.float32)
    norms, step = np.zeros(len(codes), np.float32), np.zeros(codes.shape[1], np.float32)
    for row in range(len(codes)):
        kind, factor = version[row], scale[row]
        for j in range(len(step)):
            step[j] = codes[row, j] * factor - means[kind, j]
        norms[row] = _dot(step, step)
    return means, norms


@compiled
def pool(
    codes: np.ndarray, scale: np.ndarray, version: np.ndarray, means: np.ndarray,
    rows: np.ndarray, cuts: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:  # fmt: skip
    """The centred sum of each run `rows[cuts[i]:cuts[i + 1]]`, over its rows of the newest version."""
    sums = np.zeros((len(cuts) - 1, codes.shape[1]), np.float32)
    newest = np.full(len(sums), -1, np.int32)
    for run in range(len(sums)):
        for i in range(cuts[run], cuts[run + 1]):
            newest[run] = max(newest[run], version[rows[i]])
        total, mean = sums[run], means[newest[run]]
        for i in range(cuts[run], cuts[run + 1]):
            _fetch_row(codes, scale, version, rows[min(i + _LOOK_AHEAD, len(rows) - 1)])
            if version[rows[i]] == newest[run]:
                code, factor = codes[rows[i]], scale[rows[i]]
                for j in range(len(total)):
                    total[j] += code[j] * factor - mean[j]
    return sums, newest


@compiled
def split(
    codes: np.ndarray, scale: np.ndarray, version: np.ndarray, means: np.ndarray,
    rows: np.ndarray, cuts: np.ndarray, roots: np.ndarray, seed: int,
) -> None:  # fmt: skip
    """Halve each `rows[cuts[roots[i]]:cuts[roots[i + 1]]]` in place, again and again, down to the cuts.

    Neighbours are paired and the halves keep their order. Where the halves differ in size, evenly spaced
    rows go straight to the larger one, and the pairs after them make up for it.
    """
    total = np.zeros(codes.shape[1], np.float32)
    step = np.zeros(codes.shape[1], np.float32)
    back = np.empty(len(rows), np.int64)
    state = np.uint64(seed)
    pending = [(roots[i], roots[i + 1]) for i in range(len(roots) - 1)]
    while pending:
        low, high = pending.pop()
        if high - low < 2:
            continue
        state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
        middle = (low + high + np.int64(state >> np.uint64(63))) // 2
        pending.append((middle, high))
        pending.append((low, middle))
        start, stop = cuts[low], cuts[high]
        size = stop - start
        surplus = 2 * (cuts[middle] - start) - size
        owed = np.int64(state >> np.uint64(20)) % size
        fronts, backs, held, current = start, 0, -1, -2
        for i in range(start, stop):
            b = rows[i]
            if size > 2048:
                _fetch_row(codes, scale, version, rows[min(i + _LOOK_AHEAD, stop - 1)])
            if version[b] != current:
                current = version[b]
                total[:] = 0
            owed += abs(surplus)
            if owed >= size:
                owed -= size
                sign = np.float32(1 if surplus > 0 else -1)
                factor = scale[b]
                for j in range(len(total)):
                    total[j] += sign * (codes[b, j] * factor - means[current, j])
                if surplus > 0:
                    rows[fronts] = b
                    fronts += 1
                else:
                    back[backs] = b
                    backs += 1
                continue
            if held < 0:
                held = b
                continue
            a, held = held, -1
            scale_a, scale_b = scale[a], scale[b]
            if version[a] != current:
                scale_a = scale_b = np.float32(0)
            for j in range(len(step)):
                step[j] = codes[a, j] * scale_a - codes[b, j] * scale_b
            lean = _dot(total, step)
            if lean == 0:
                state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
                lean = np.float64(state >> np.uint64(63)) - 0.5
            sign = np.float32(1 if lean < 0 else -1)
            for j in range(len(step)):
                total[j] += sign * step[j]
            rows[fronts], back[backs] = (a, b) if lean < 0 else (b, a)
            fronts += 1
            backs += 1
        for i in range(backs):
            rows[fronts + i] = back[i]


@compiled
def shuffle_runs(rows: np.ndarray, cuts: np.ndarray, draws: np.ndarray) -> None:
    """Fisher-Yates inside each run, from uniform draws."""
    for run in range(len(cuts) - 1):
        for i in range(cuts[run] + 1, cuts[run + 1]):
            j = cuts[run] + int(draws[i] * (i - cuts[run] + 1))
            rows[i], rows[j] = rows[j], rows[i]


@compiled
def walk(
    codes: np.ndarray, scale: np.ndarray, mean: np.ndarray, rows: np.ndarray, paired: bool, limits: np.ndarray
) -> np.ndarray:
    """One pass with one running sum, over pairs or over rows less `mean`.

    The item at `i` goes to the front if its inner product with the sum is at most `limits[i]`.
    """
    total = np.zeros(codes.shape[1], np.float32)
    step = np.zeros(codes.shape[1], np.float32)
    order = np.empty_like(rows)
    front, back = 0, len(rows) - 1
    for i in range(0, len(rows) - paired, 1 + paired):
        a, b = rows[i], rows[i + paired]
        scale_a, scale_b = scale[a], scale[b]
        for j in range(len(step)):
            step[j] = codes[a, j] * scale_a - (codes[b, j] * scale_b if paired else mean[j])
        first = _dot(total, step) <= limits[i]
        sign = np.float32(1 if first else -1)
        for j in range(len(step)):
            total[j] += sign * step[j]
        if paired or first:
            order[front] = a if first else b
            front += 1
        if paired or not first:
            order[back] = b if first else a
            back -= 1
    if front == back:
        order[front] = rows[-1]
    return order

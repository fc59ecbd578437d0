import numpy as np
import pytest

from ray_grab.order import kernels
from ray_grab.order.rules import RULES, MeanBalance, PairBalance, RandomBalance, TreeBalance, resolve
from ray_grab.order.sketches import MISSING, Sketches
from ray_grab.order.steps import every
from ray_grab.order.vectors import Vectors

BALANCING = [TreeBalance(), PairBalance(), MeanBalance(), PairBalance(True), MeanBalance(True)]


def sample(count, dim=8, seed=0):
    return Sketches.encode(np.random.default_rng(seed).standard_normal((count, dim)) + 3)


def decoded(sketches):
    return sketches.codes * sketches.scale[:, None].astype(np.float64)


def arrange(rule, sketches, batch=16, rows=None, seed=0):
    rows = np.arange(len(sketches)) if rows is None else rows
    return rule.arrange(Vectors(sketches), rows, every(batch, len(rows)), None, np.random.default_rng(seed))


def naive_pair(vectors, rows):
    total, front, back = np.zeros(vectors.shape[1]), [], []
    for a, b in zip(rows[::2], rows[1::2], strict=False):
        if total @ (vectors[a] - vectors[b]) > 0:
            a, b = b, a
        total += vectors[a] - vectors[b]
        front.append(a)
        back.append(b)
    return front + list(rows[len(rows) // 2 * 2 :]) + back[::-1]


def naive_mean(vectors, rows):
    total, front, back = np.zeros(vectors.shape[1]), [], []
    for row in rows:
        centred = vectors[row] - vectors.mean(axis=0)
        sign = 1 if total @ centred <= 0 else -1
        total += sign * centred
        (front if sign > 0 else back).append(row)
    return front + back[::-1]


@pytest.mark.parametrize("count", [1, 2, 3, 64, 257])
@pytest.mark.parametrize(("rule", "naive"), [(PairBalance(), naive_pair), (MeanBalance(), naive_mean)])
def test_agrees_with_the_naive_reference_epoch_after_epoch(rule, naive, count):
    sketches, rows = sample(count), np.random.default_rng(1).permutation(count)
    for _ in range(3):
        expected = naive(decoded(sketches), rows)
        rows = arrange(rule, sketches, rows=rows)
        assert rows.tolist() == expected


@pytest.mark.parametrize("rule", [*BALANCING, RandomBalance()])
def test_any_input_gives_a_repeatable_permutation(rule):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        count, batch = rng.integers(1, 300), rng.integers(1, 40)
        vectors = rng.standard_normal((count, rng.integers(1, 20))) * 10.0 ** rng.integers(-40, 38, (count, 1))
        vectors[rng.random(count) < 0.2] = rng.choice([np.nan, np.inf, 0])
        sketches = Sketches.encode(vectors)
        sketches.version[(rng.random(count) < 0.3) & (sketches.version == 0)] = 2
        order = arrange(rule, sketches, batch)
        assert sorted(order) == list(range(count))
        assert (order == arrange(rule, sketches, batch)).all()


def largest_prefix(sketches, order, batch=16):
    centred = decoded(sketches) - decoded(sketches).mean(axis=0)
    return np.linalg.norm(np.cumsum(centred[order], axis=0)[batch - 1 :: batch], axis=1).max()


@pytest.mark.parametrize("rule", BALANCING)
@pytest.mark.parametrize("count", [4096, 3001])
def test_prefix_sums_end_far_below_a_random_orders(rule, count):
    sketches, order = sample(count), np.arange(count)
    before = largest_prefix(sketches, order)
    for epoch in range(6):
        order = arrange(rule, sketches, rows=order, seed=epoch)
    assert largest_prefix(sketches, order) < 0.4 * before


@pytest.mark.parametrize("count", [64 * 32, 64 * 33 + 7, 64 * 3])
def test_tree_balances_every_batch_whatever_their_number(count):
    sketches, cuts = sample(count, dim=4), every(64, count)
    assert Vectors(sketches).noise(arrange(TreeBalance(), sketches, 64), cuts, 0, (1,))[0] < 0.15


@pytest.mark.parametrize("dim", [1, 7, 512, 5000])
def test_tree_halves_as_the_naive_pair_pass_does_over_a_wide_range_of_norms(dim):
    rng = np.random.default_rng(dim)
    sketches = Sketches.encode(rng.standard_normal((256, dim)) * np.geomspace(1000, 1, 256)[:, None])
    vectors, rows = Vectors(sketches), np.arange(256)
    kernels.split(*vectors.table, vectors.means, rows, np.array([0, 128, 256]), np.array([0, 2]), dim)
    assert set(naive_pair(decoded(sketches), np.arange(256))[:128]) in (set(rows[:128]), set(rows[128:]))


def test_noise_of_a_random_order_is_one():
    sketches = sample(20_000)
    order = np.random.default_rng(0).permutation(20_000)
    assert Vectors(sketches).noise(order, every(16, 20_000), 0, (1, 4)) == pytest.approx([1, 1], abs=0.1)


@pytest.mark.parametrize("rule", BALANCING)
def test_rows_without_a_sketch_are_spread_over_the_epoch(rule):
    vectors = np.random.default_rng(0).standard_normal((2000, 8))
    vectors[:500] = np.nan
    sketches = Sketches.encode(vectors)
    assert (sketches.version[:500] == MISSING).all()
    assert np.abs((arrange(rule, sketches).reshape(4, -1) < 500).sum(axis=1) - 125).max() < 10


def test_sketches_on_other_bases_are_not_compared():
    sketches = sample(2048)
    sketches.version[1024:] = 1
    sketches.scale[1024:] *= 1000
    order = arrange(TreeBalance(), sketches, 64)
    assert Vectors(sketches).noise(order, every(64, 2048), 0, (4,))[0] < 0.2


def test_tree_gives_a_new_order_from_old_sketches():
    sketches = sample(1024)
    first, second = (set(arrange(TreeBalance(), sketches, 64, seed=seed)[:512]) for seed in (0, 1))
    assert 200 < len(first & second) < 312


def test_unknown_rule_lists_the_known_ones():
    with pytest.raises(ValueError, match=str(list(RULES)).replace("[", r"\[")):
        resolve("trees")

import numpy as np
import pytest

from ray_grab import UniMax, unimax_weights
from ray_grab.order.mix import Mixer
from ray_grab.order.planner import WINDOW_ROWS, Planner
from ray_grab.order.rules import RULES, RandomBalance, TreeBalance
from ray_grab.order.sketches import Sketches
from ray_grab.order.steps import Batching, Plan, Shard, greedy_cuts, offsets
from ray_grab.order.vectors import Vectors

TREE = TreeBalance()


def plan_of(planner, batching, epoch=0, sketches=None):
    windows = [window.plan() for window in planner.windows(epoch, batching, sketches, None)[1]]
    assert [window.last for window in windows] == [False] * (len(windows) - 1) + [True]
    return Plan.join(windows)


def sample(count, dim=4):
    return Sketches.encode(np.random.default_rng(0).standard_normal((count, dim)))


def noise(sketches, plan, span=1):
    return Vectors(sketches).noise(plan.rows, plan.cuts, 0, (span,))[0]


def batches(plan):
    return np.split(plan.rows, np.cumsum(plan.sizes)[:-1])


def lengths(count):
    return np.random.default_rng(0).lognormal(3, 0.7, count).round().clip(1, 200)


@pytest.mark.parametrize("seed", range(200))
def test_every_row_once_and_equal_steps_under_any_settings(seed):
    rng = np.random.default_rng(seed)
    ranks, size = int(rng.integers(1, 6)), int(rng.integers(1, 9))
    count = int(rng.integers(ranks, 400))
    costs = rng.integers(0, 20, count).astype(float) if rng.random() < 0.6 else None
    group = int(rng.integers(1, 100)) if costs is not None and rng.random() < 0.5 else None
    stream = int(rng.integers(1, 100)) if rng.random() < 0.5 else None
    planner = Planner(count, rng.choice(list(RULES.values()))(), seed, costs, group, stream_rows=stream)
    budgeted = costs is not None and rng.random() < 0.5
    batching = Batching(ranks, None, max_cost=int(rng.integers(19, 90))) if budgeted else Batching(ranks, size)
    plan = plan_of(planner, batching, 1, sample(count) if seed % 3 else None)
    redealt = planner.redeal(plan, 0, batching, batching, 1)
    for each in (plan, redealt):
        assert len(set(each.rows)) == len(each.rows) == each.sizes.sum()
        assert each.sizes.min() >= 1
        if budgeted:
            assert count - len(each.rows) < ranks * (1 + (each is redealt))
            assert max(costs[batch].sum() for batch in batches(each)) <= batching.max_cost
        else:
            assert len(each.rows) == count - (count % ranks if size == 1 else 0)
            assert each.sizes.max() <= size and (each.sizes[:-2] == size).all()
    shards = [plan.shard(rank) for rank in range(ranks)]
    assert sorted(np.concatenate([shard.rows for shard in shards])) == sorted(plan.rows)
    assert all((plan.rows[shard.positions] == shard.rows[shard.cuts[:-1]]).all() for shard in shards)


@pytest.mark.parametrize("seed", range(20))
def test_joined_shards_of_windows_are_the_shard_of_their_plan(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 5, (rng.integers(1, 30), 3))
    plan, weights, parts, start = Plan(rng.permutation(sizes.sum()), sizes), rng.random(sizes.sum()), [], 0
    for window in plan.windows(rng.integers(1, 9)):
        parts.append(window.shard(seed % 3, start, weights[start:]))
        start += len(window.rows)
    np.testing.assert_equal(vars(Shard.join(parts)), vars(plan.shard(seed % 3, 0, weights)))


def test_greedy_cuts_fill_each_part_and_give_an_oversized_item_its_own():
    totals = offsets(np.array([1, 1, 2, 0, 2, 9, 0, 0, 4, 1]))
    assert greedy_cuts(totals, 4, [1] + [9] * 9).tolist() == [0, 1, 4, 5, 6, 9, 10]
    assert greedy_cuts(totals[:1], 4, []).tolist() == [0]


def test_a_seed_means_one_order():
    plan = plan_of(Planner(12, TREE, 7), Batching(2, 2), 1, Sketches.encode(np.arange(24).reshape(12, 2) % 7))
    assert plan.rows.tolist() == [11, 5, 0, 6, 7, 8, 9, 10, 1, 4, 2, 3]


@pytest.mark.parametrize("batching", [Batching(4, 1), Batching(2, 5, drop_last=True)])
def test_rows_left_out_take_turns(batching):
    left = [set(range(103)) - set(plan_of(Planner(103, TREE, 0), batching, epoch).rows) for epoch in range(35)]
    assert {len(rows) for rows in left} == {3}
    assert len(set().union(*left)) == 103


def test_many_windows_are_as_balanced_as_one():
    count = 3 * WINDOW_ROWS + 11
    sketches = sample(count)
    plan = plan_of(Planner(count, TREE, 0), Batching(2, 32), 1, sketches)
    assert (np.sort(plan.rows) == np.arange(count)).all()
    assert noise(sketches, plan) < 0.1 and noise(sketches, plan, 1024) < 0.01


@pytest.mark.parametrize("with_sketches", [False, True])
def test_streaming_reads_runs_of_neighbours_and_mixes_sorted_labels(with_sketches):
    count = 2**18
    labels = np.arange(count) * 10 // count
    sketches = Sketches.encode(np.eye(10)[labels] + np.random.default_rng(0).normal(0, 0.3, (count, 10)))
    planner = Planner(count, TREE, 0, stream_rows=2**15)
    plan = plan_of(planner, Batching(2, 32), 1, sketches if with_sketches else None)
    for window in plan.rows.reshape(8, -1):
        assert (np.diff(np.sort(window)) == 1).mean() > 0.85
        assert np.bincount(labels[window]) / len(window) == pytest.approx(0.1, abs=0.01)
    assert noise(sketches, plan) < (0.2 if with_sketches else 1.1)


def test_sorted_input_is_balanced_over_windows_that_do_not_halve_evenly():
    count = 25 * 4096
    labels = np.arange(count) * 10 // count
    sketches = Sketches.encode(np.eye(10)[labels] + np.random.default_rng(0).normal(0, 0.3, (count, 10)))
    assert noise(sketches, plan_of(Planner(count, TREE, 0, stream_rows=4096), Batching(2, 32), 1, sketches), 64) < 0.2


def test_dealing_by_cost_evens_the_ranks_and_keeps_the_global_batches():
    costs, sketches, batching = lengths(10_000), sample(10_000), Batching(8, 32)
    plain, dealt = (plan_of(Planner(10_000, TREE, 0, c), batching, 1, sketches) for c in (None, costs))
    assert dealt.imbalance(costs) < 1.01 and plain.imbalance(costs) > 1.1
    assert (plain.sizes == dealt.sizes).all()
    for a, b in zip(*(np.split(plan.rows, plan.cuts[1:-1]) for plan in (plain, dealt)), strict=True):
        assert set(a) == set(b)
    heaviest = np.array([costs[batch].max() for batch in batches(dealt)]).reshape(-1, 8).argmax(axis=1)
    assert len(set(heaviest)) > 5


@pytest.mark.parametrize("sketches", [None, sample(20_001)])
def test_grouping_cuts_padding_without_a_sawtooth(sketches):
    costs = lengths(20_001)
    plan = plan_of(Planner(20_001, TREE, 0, costs, 4096), Batching(2, 16), 1, sketches)
    assert sum(len(batch) * costs[batch].max() for batch in batches(plan)) < 1.06 * costs.sum()
    longest = np.array([costs[batch].max() for batch in batches(plan)[::2]])
    assert abs(np.corrcoef(longest[1:], longest[:-1])[0, 1]) < 0.2
    assert sketches is None or noise(sketches, plan, 16) < 0.4


def test_rows_left_out_under_a_budget_are_not_always_the_costliest():
    costs = np.random.default_rng(0).integers(300, 513, 1007).astype(float)
    planner, batching = Planner(1007, TREE, 0, costs, 256), Batching(8, None, max_cost=512)
    left = [np.setdiff1d(np.arange(1007), plan_of(planner, batching, epoch).rows) for epoch in range(40)]
    assert {len(rows) for rows in left} == {7} and np.bincount(np.concatenate(left)).max() <= 3
    assert costs[np.concatenate(left)].mean() == pytest.approx(costs.mean(), abs=12)


def test_a_row_over_the_budget_is_named():
    with pytest.raises(ValueError, match="Row 2 costs 50, more than max_cost=40"):
        plan_of(Planner(4, TREE, 0, np.array([1.0, 2, 50, 3])), Batching(1, None, max_cost=40))


def test_other_workers_get_the_same_global_batches():
    planner = Planner(1003, TREE, 0, lengths(1003))
    plan = plan_of(planner, Batching(4, 6))
    other = planner.redeal(plan, 10, Batching(4, 6), Batching(3, 8), 0)
    assert other.sizes.shape == (len(plan.sizes), 3)
    for a, b in zip(*(np.split(each.rows, each.cuts[1:-1]) for each in (plan, other)), strict=True):
        assert set(a) == set(b)


def test_unimax_weights_share_what_the_small_sources_leave():
    assert unimax_weights([1000, 10, 100, 0], 300, 2) == pytest.approx(np.array([140, 20, 140, 0]) / 300)
    assert unimax_weights([1, 3], 100, 1) == pytest.approx([0.25, 0.75])
    for bad in ([[1, -1], 1, 1], [[0, 0], 1, 1], [[1], 0, 1], [[1], 1, 0], [[1, None], 1, 1]):
        with pytest.raises(ValueError):
            unimax_weights(*bad)


@pytest.mark.parametrize("stream_rows", [None, 256])
@pytest.mark.parametrize("rule", list(RULES.values()))
@pytest.mark.parametrize("sized", [False, True])
def test_a_mix_keeps_its_proportions_cap_and_turns(rule, sized, stream_rows):
    sources = np.repeat([0, 1, 2], [5000, 700, 90])
    sizes = lengths(len(sources)) if sized else np.ones(len(sources))
    mix = UniMax("source", 4000 * sizes.mean(), max_repeats=4, epochs=3)
    planner = Planner(len(sources), rule(), 0, mixer=Mixer(mix, sources, sizes, 0), stream_rows=stream_rows)
    counts = np.zeros(len(sources), int)
    for epoch in range(3):
        plan = plan_of(planner, Batching(2, 16), epoch, sample(len(sources)) if epoch else None)
        for step in np.split(plan.rows, plan.cuts[1:-1]):
            np.add.at(counts, step, 1)
            assert all(np.ptp(counts[sources == source]) <= 1 for source in range(3))
        for quarter in np.array_split(sources[plan.rows], 4):
            assert (quarter == 2).mean() == pytest.approx((sources[plan.rows] == 2).mean(), abs=0.03)
    assert counts.max() == 4
    weights = unimax_weights(np.bincount(sources, sizes), mix.budget, 4)
    assert np.bincount(sources, sizes * counts) / mix.budget == pytest.approx(weights, abs=0.002)
    with pytest.raises(ValueError, match="spread over 3 epoch"):
        plan_of(planner, Batching(2, 16), 3)


def test_a_mix_of_a_thousand_to_one_keeps_its_ratio_and_is_balanced():
    sources = np.repeat([0, 1], [100_000, 100])
    sketches, mixer = sample(len(sources)), Mixer(UniMax("source", 100_100), sources, None, 0)
    for rule in (TREE, RandomBalance()):
        plan = plan_of(Planner(len(sources), rule, 0, mixer=mixer), Batching(2, 32), 0, sketches)
        assert np.abs(sources[plan.rows].reshape(10, -1).sum(axis=1) - 10).max() <= 2
        assert (noise(sketches, plan) < 0.1) == (rule == TREE)


def test_a_budget_past_the_cap_gives_the_largest_one():
    with pytest.raises(ValueError, match="largest possible budget is 30"):
        Mixer(UniMax("source", 31, max_repeats=3), np.arange(10) % 2, None, 0)

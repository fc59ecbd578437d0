import numpy as np
import pandas as pd
import pytest
import ray
from ranks import each, eventually, flat, global_batches, numbered, shards_of

from ray_grab import Thin

THIN, ROWS = Thin(0.25, "weight"), 400


def gradients(ids):
    """Every tenth row is twenty times as hard."""
    ids = np.asarray(ids)
    return np.where(ids % 10, 1, 20)[:, None] * np.column_stack([np.sin(ids), np.cos(ids)])


def one_pass(shard, **options):
    steps = []
    for batch in shard.iter_batches(**options):
        shard.report_sketches(gradients(batch["id"]))
        steps.append(list(zip(np.asarray(batch["id"]).tolist(), np.asarray(batch["weight"]).tolist(), strict=True)))
    return steps


def epoch_of(shards, **options):
    return global_batches(each(shards, lambda shard, _: one_pass(shard, **{"batch_size": 8, **options})))


def assert_hard_rows_come_every_time(steps):
    weights = dict(flat(steps))
    assert len(weights) == len(flat(steps)) == 100
    assert [weights[row] for row in range(0, ROWS, 10)] == pytest.approx([0.25] * 40)
    assert [weight for row, weight in weights.items() if row % 10] == pytest.approx([1.5] * 60)


def noisy(batch):
    return {**batch, "noise": np.random.default_rng().random(len(batch["id"]))}


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: numbered(ROWS), {"balance": "random"}),
        (lambda: ray.data.from_pandas(pd.DataFrame({"id": range(ROWS)})), {"balance": "pair"}),
        (lambda: numbered(ROWS), {"cost": "cost", "group_size": 32, "per_epoch_preprocessor": noisy, "fraction": 5e-5}),
        (lambda: numbered(ROWS).map_batches(noisy), {}),
    ],
    ids=["random", "pandas", "everything", "reread"],
)
def test_rows_are_drawn_by_their_gradients_and_weighted_in_every_format(make, options):
    shards = shards_of(make(), 2, thin=THIN, **options)
    first = [epoch_of(shards) for _ in range(8)]
    assert {weight for _, weight in flat(first[0])} == {1} and len(dict(flat(flat(first)))) == ROWS
    for batch_format in ("numpy", "pandas", "pyarrow"):
        assert_hard_rows_come_every_time(steps := epoch_of(shards, batch_format=batch_format))
        assert len(steps) == shards[1].steps_per_epoch(8) == 7
    assert shards[0].metrics()["thinning_noise"] < 0.3 and "Thinning removed 7" in shards[0].stats().splitlines()[-1]
    assert len(epoch_of(shards, drop_last=True)) == shards[0].steps_per_epoch(8, drop_last=True) == 6


def test_scores_last_through_an_elastic_resume_and_a_warm_start(log):
    def save(shard, _):
        batches = iter(shard.iter_batches(batch_size=6))
        for _ in range(3):
            shard.report_sketches(gradients((batch := next(batches))["id"]))
            done.append(list(zip(batch["id"].tolist(), batch["weight"].tolist(), strict=True)))
        return shard.state_dict()

    two, three = (shards_of(numbered(ROWS), ranks, thin=THIN, id_column="id") for ranks in (2, 3))
    for _ in range(8):
        epoch_of(two)
    assert eventually(lambda: len(log.messages) == 8, 5)
    assert log.messages[-1].startswith(two[0].stats().splitlines()[-1]) and "s for data" in log.messages[-1]
    done = []
    state = each(two, save)[0]
    each(three, lambda shard, _: shard.load_state_dict(state))
    assert_hard_rows_come_every_time(done + epoch_of(three, batch_size=5))
    each(three, lambda shard, _: shard.warm_start(state))
    assert_hard_rows_come_every_time(epoch_of(three))


def test_the_ranks_of_a_replica_share_rows_and_weights_when_scores_are_in_the_row_stores():
    def run(per_replica):
        options = {"thin": THIN, "fraction": 0.3, "spread": True, "ranks_per_replica": per_replica}
        shards = shards_of(numbered(ROWS), 2 * per_replica, **options)
        return each(shards, lambda shard, _: [one_pass(shard, batch_size=8) for _ in range(9)])

    first, second = run(1)
    assert run(2) == [first, first, second, second]
    assert_hard_rows_come_every_time(global_batches([first[-1], second[-1]]))


def test_a_weight_column_that_exists_is_refused():
    with pytest.raises(ValueError, match=r"has a column 'cost' already.*weight_column"):
        shards_of(numbered(9), 1, thin=Thin(0.5, "cost"))
    (shard,) = shards_of(numbered(9), 1, thin=Thin(0.5, "noise"), per_epoch_preprocessor=noisy)
    with pytest.raises(ValueError, match="per_epoch_preprocessor returned a column 'noise'"):
        list(shard.iter_torch_batches())


def test_a_restart_with_no_state_draws_other_rows():
    first, again = (shards_of(numbered(ROWS), 1, thin=THIN) for _ in range(2))
    again[0]._link.salt = 5
    assert len(dict(flat(epoch_of(first))).keys() & dict(flat(epoch_of(again)))) < 50

import threading
import time

import numpy as np
import pyarrow as pa
import pytest
import ray
import torch
from ranks import each, eventually, flat, fractions, global_batches, numbered, one_pass, shards_of, vectors_for
from ray.data.collate_fn import ArrowBatchCollateFn, PandasBatchCollateFn

from benchmarks.peak_use import PeakUse
from ray_grab import GraBDataConfig, PairBalance, UniMax, unimax_weights
from ray_grab.order.planner import Planner
from ray_grab.order.rules import resolve
from ray_grab.order.sketches import Sketches
from ray_grab.order.steps import Batching, Plan


@pytest.mark.parametrize(
    ("ranks", "balance", "fraction"),
    [
        (1, "tree", None),
        (2, "tree", 1),
        (3, "tree", 0.3),
        (4, "tree", None),
        (2, "mean", None),
        (3, PairBalance(True), None),
        (2, "random", None),
    ],
)
def test_ranks_get_exactly_the_planned_order_whatever_the_timing(ranks, balance, fraction):
    shards = shards_of(numbered(1003), ranks, fraction, balance=balance, seed=5)

    def run(shard, rank):
        delay = lambda steps: time.sleep(0.02 * ((len(steps) + rank) % 13 == 0))  # noqa: E731
        return [one_pass(shard, delay, batch_size=10, prefetch_batches=rank * 2) for _ in range(3)]

    received = each(shards, run)
    planner, sketches, order, orders = Planner(1003, resolve(balance), 5), None, None, set()
    for epoch in range(3):
        plan = Plan.join([w.plan() for w in planner.windows(epoch, Batching(ranks, 10), sketches, order)[1]])
        for rank in range(ranks):
            shard = plan.shard(rank)
            assert received[rank][epoch] == [batch.tolist() for batch in np.split(shard.rows, shard.cuts[1:-1])]
        assert sorted(flat(global_batches([passes[epoch] for passes in received]))) == list(range(1003))
        order = plan.rows
        orders.add(order.tobytes())
        sketches = None if balance == "random" else Sketches.encode(vectors_for(range(1003), epoch))
    assert len(orders) == 3 and [shard.epoch for shard in shards] == [3] * ranks


@pytest.mark.parametrize("fraction", [None, 1, 0.3, 0.01])
def test_sorted_input_is_balanced(fraction):
    shards = shards_of(numbered(40_000, 7), 2, fraction)
    noises = []
    for _ in range(2):
        batches = global_batches(each(shards, lambda shard, _: one_pass(shard, batch_size=64)))
        assert sorted(flat(batches)) == list(range(40_000))
        noises.append(shards[0].metrics()["batch_noise"])
    assert 0.8 < noises[0] < 1.2 and noises[1] < 0.1
    assert shards[1].metrics()["rows_without_sketch"] == 0


@pytest.mark.smoke
def test_a_slow_first_task_does_not_push_the_read_past_its_share():
    def widen(batch):
        time.sleep(4 * (batch["id"][0] == 0))
        for ids in np.split(batch["id"], 30):
            yield {"id": ids, "wide": np.ones((len(ids), 200_000), np.uint8)}

    dataset = ray.data.range(900, override_num_blocks=3).map_batches(widen, batch_size=None)
    with PeakUse() as use:
        (shard,) = shards_of(dataset, 1, 0.05, balance="random")
    assert 0 < use.held <= 0.05 * ray.cluster_resources()["object_store_memory"]
    assert sorted(flat(batch["id"].tolist() for batch in shard.iter_batches(batch_size=10))) == list(range(900))


def test_peeks_and_breaks_spoil_nothing():
    def run(shard, rank, peek):
        passes = []
        for _ in range(3):
            if peek and rank == 0:
                next(iter(shard.iter_batches(batch_size=3)))
            passes.append(one_pass(shard, batch_size=10))
        return passes

    plain, shards = shards_of(numbered(500), 2), shards_of(numbered(500), 2)
    assert each(shards, lambda s, r: run(s, r, True)) == each(plain, lambda s, r: run(s, r, False))

    def stop_early(shard, rank):
        for step, _ in enumerate(shard.iter_batches(batch_size=10)):
            if step == 4:
                break
        assert shard.epoch == 4
        return one_pass(shard, batch_size=10)

    assert sorted(flat(global_batches(each(shards, stop_early)))) == list(range(500))
    assert eventually(lambda: not any("prefetch" in thread.name for thread in threading.enumerate()))


@pytest.mark.smoke
def test_every_way_to_iterate_gives_the_planned_order():
    class Arrow(ArrowBatchCollateFn):
        def __call__(self, batch):
            return {"id": torch.tensor(batch["id"].to_pylist())}

    class Pandas(PandasBatchCollateFn):
        def __call__(self, batch):
            return {"id": torch.tensor(batch["id"].tolist())}

    (shard,) = shards_of(numbered(103).drop_columns(["source"]), 1, balance="random")
    start = shard.state_dict()
    expected = flat(one_pass(shard, batch_size=8))
    for batches in [
        shard.iter_batches(batch_size=8, batch_format="pandas"),
        shard.iter_batches(batch_size=8, batch_format="pyarrow", prefetch_batches=0),
        shard.iter_torch_batches(batch_size=8, dtypes={"id": torch.float64, "cost": torch.int8}, device="cpu"),
        shard.iter_torch_batches(batch_size=8, collate_fn=Arrow(), prefetch_batches=4),
        shard.iter_torch_batches(batch_size=8, collate_fn=Pandas()),
        shard.iter_torch_batches(batch_size=8, collate_fn=lambda batch: {"id": batch["id"]}),
        ({"id": [row["id"]]} for row in shard.iter_rows()),
    ]:
        shard.load_state_dict(start)
        assert flat(np.asarray(batch["id"]).tolist() for batch in batches) == expected
    batches = list(shard.iter_torch_batches(batch_size=10, dtypes=torch.float16, drop_last=True))
    assert [(len(b["id"]), b["cost"].dtype) for b in batches] == [(10, torch.float16)] * 10
    assert shard.metrics()["rows_left_out"] == 3 and "rows_left_out: 3" in shard.stats()
    assert shard.schema().names == ["id", "cost"] and shard.schema().types == [pa.int64()] * 2


def test_bad_calls_are_refused_and_missing_sketches_are_counted():
    (shard,) = shards_of(numbered(50), 1)
    for options, message in [
        ({"local_shuffle_buffer_size": 9}, "undo the planned order"),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": None}, "batch_size"),
        ({"batch_format": "polars"}, "batch_format"),
        ({"batch_size": 60, "drop_last": True}, "too few"),
        ({"max_cost": 9}, "cost="),
    ]:
        with pytest.raises(ValueError, match=message):
            list(shard.iter_batches(**options))
    with pytest.raises(RuntimeError, match="once for each batch"):
        shard.report_sketches(np.ones((1, 2)))
    with pytest.raises(TypeError, match="'source' cannot become a tensor"):
        list(shard.iter_torch_batches())
    with pytest.warns(UserWarning, match=r"no usable sketch.*watch\(model\)"):
        list(shard.iter_batches(batch_size=10))
    assert shard.metrics()["rows_without_sketch"] == 50
    for batch in shard.iter_batches(batch_size=10):
        for shape in [(10,), (9, 2), (10, 0), (10, 2, 2)]:
            with pytest.raises(ValueError, match=r"shape \[10, dim\]"):
                shard.report_sketches(np.ones(shape))
        shard.report_sketches(torch.tensor(np.where(batch["id"][:, None] < 7, np.nan, vectors_for(batch["id"]))))
    assert shard.metrics()["rows_without_sketch"] == 7
    with pytest.raises(ValueError, match="had 4 coordinates"):
        for _ in shard.iter_batches(batch_size=10):
            shard.report_sketches(np.ones((10, 5)))
    assert sorted(flat(one_pass(shard, batch_size=10))) == list(range(50))


def test_tensors_are_aligned_as_torchs_own_wherever_their_batch_lay():
    x = np.arange(200 * 13, dtype=np.float32).reshape(200, 13)
    (shard,) = shards_of(ray.data.from_items([{"id": i, "y": i / 2, "x": x[i]} for i in range(200)]), 1)
    for batch in shard.iter_torch_batches(batch_size=7):
        assert [column.data_ptr() % 64 for column in batch.values()] == [0, 0, 0]
        assert (batch["x"].numpy() == x[batch["id"]]).all() and (batch["y"] * 2 == batch["id"]).all()


def test_ranks_must_ask_for_the_same_batch_size():
    with pytest.raises(ValueError, match="same batch_size"):
        each(shards_of(numbered(200), 2), lambda shard, rank: [one_pass(shard, batch_size=8 + rank) for _ in "ab"])


def test_an_absent_or_departed_rank_is_named():
    shards = shards_of(numbered(200), 3, timeout_s=2)
    each(shards[:2], lambda shard, _: one_pass(shard, batch_size=8))
    with pytest.raises(TimeoutError, match=r"Rank\(s\) \[2\] did not finish epoch 0"):
        one_pass(shards[0], batch_size=8)
    shards = shards_of(numbered(200), 3)
    each(shards, lambda shard, rank: one_pass(shard, batch_size=8) if rank < 2 else next(iter(shard.iter_batches())))
    with pytest.raises(RuntimeError, match=r"Rank\(s\) \[2\] died or left"):
        one_pass(shards[0], batch_size=8)


def test_a_dataset_that_gets_no_cpu_is_an_error():
    held = ray.util.placement_group([{"CPU": 3}] * 2)
    ray.get(held.ready())
    try:
        with pytest.raises(TimeoutError, match="hold all 6 CPU"):
            shards_of(ray.data.range(100), 2, timeout_s=2)
    finally:
        ray.util.remove_placement_group(held)


def test_collate_gets_a_thread_for_each_prefetched_batch():
    (shard,), together = shards_of(numbered(90), 1, balance="random"), threading.Barrier(4, timeout=20)

    def collate(batch):
        if threading.current_thread() is not threading.main_thread():
            together.wait()
        return torch.tensor(batch["id"])

    start, expected = shard.state_dict(), one_pass(shard, batch_size=10)
    shard.load_state_dict(start)
    assert [
        ids.tolist() for ids in shard.iter_torch_batches(batch_size=10, collate_fn=collate, prefetch_batches=4)
    ] == expected


@pytest.mark.smoke
def test_other_datasets_are_stock():
    (shards,) = GraBDataConfig(datasets_to_split=["train"]).configure({"valid": numbered(9)}, 1, None, None)
    assert type(shards["valid"]) is type(numbered(9).iterator())
    assert sorted(row["id"] for row in shards["valid"].iter_rows()) == list(range(9))


@fractions
def test_cost_mix_preprocessor_and_streaming_together(fraction):
    def double(batch):
        return {**batch, "double": batch["id"] * 2}

    mix = UniMax("source", 30_000, max_repeats=3, epochs=2, size="cost")
    options = {"cost": lambda batch: batch["cost"], "group_size": 256, "mix": mix, "per_epoch_preprocessor": double}
    shards, costs = shards_of(numbered(3000), 3, fraction, **options), np.arange(3000) * 7 % 23 + 1

    def run(shard, rank):
        steps = []
        for batch in shard.iter_batches(max_cost=100):
            assert (batch["double"] == batch["id"] * 2).all() and batch["cost"].sum() <= 100
            shard.report_sketches(vectors_for(batch["id"]))
            steps.append(batch["id"].tolist())
        return steps

    rows = np.array([row for _ in range(2) for row in flat(global_batches(each(shards, run)))])
    counts = np.bincount(rows, minlength=3000)
    assert counts[:300].max() == 3 and counts[300:].max() == 1
    weights = unimax_weights([costs[:300].sum(), costs[300:].sum()], 30_000, 3)
    assert np.bincount(rows >= 300, costs[rows]) / 30_000 == pytest.approx(weights, abs=0.003)
    assert 1 <= shards[0].metrics()["load_imbalance"] < 1.1


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([1.0, -1.0, 2.0], {"cost": "v"}, "cost column 'v' is negative, null or not finite at index 1"),
        ([1, 2, None], {"cost": "v"}, "at index 2"),
        ([1, 2, 3], {"cost": "w"}, "'w' does not exist"),
        ([1, 2, 3], {"cost": lambda batch: 1}, "one number for each"),
        (["a", None, "b"], {"mix": UniMax("v", 2)}, "null"),
        (["a", "b", "a"], {"id_column": "v"}, "in 2 rows"),
        ([1, None, 3], {"id_column": "v"}, "null in row 1"),
        ([1], {}, "1 row.* for 2 workers"),
        ([], {}, "is empty"),
    ],
)
def test_bad_data_is_refused(values, options, message):
    with pytest.raises(ValueError, match=message):
        shards_of(ray.data.from_arrow(pa.table({"v": values})), 2, **options)


def test_too_many_rows_are_refused_with_the_option_that_limits_them(monkeypatch):
    monkeypatch.setattr("ray_grab.data.ingest.MAX_CENTRAL_ROWS", 50)
    monkeypatch.setattr("ray_grab.data.ingest.MAX_ROWS", 70)
    assert shards_of(numbered(60), 1)[0].steps_per_epoch(10) == 6
    with pytest.raises(ValueError, match=r"over 50 rows.*with cost, id_column\. Do without"):
        shards_of(numbered(60), 1, cost="cost", id_column="id")
    with pytest.raises(ValueError, match=r"over 70 rows, the most that can be ordered\. Train"):
        shards_of(ray.data.range(80), 1)

"""A lazy dataset means what it means in stock Ray: random transforms are drawn again in each epoch."""

import io
import logging
import time
import uuid

import numpy as np
import pyarrow as pa
import pytest
import ray
import torch
from ranks import each, flat, fractions, global_batches, numbered, one_pass, shards_of, vectors_for

from ray_grab.data import ingest

ROWS = 1200


def noisy(batch):
    return {**batch, "noise": np.random.default_rng().random(len(batch["id"]))}


def halved(batch):
    keep = np.random.default_rng().random(len(batch["id"])) < 0.5
    return {name: values[keep] for name, values in batch.items()}


def warnings_in(log):
    return [record for record in log.records if record.levelno > logging.INFO]


def epoch_of(shards, steps=None, **batching):
    """Each row's noise, by id in the order of delivery; and a state saved after `steps`."""
    states = []

    def run(shard, rank):
        rows = []
        for batch in shard.iter_batches(**batching or {"batch_size": 20}):
            shard.report_sketches(vectors_for(batch["id"]))
            assert "max_cost" not in batching or batch["cost"].sum() <= batching["max_cost"]
            rows.append(list(zip(batch["id"].tolist(), batch.get("noise", batch["id"]).tolist(), strict=True)))
            if len(rows) == steps:
                torch.save(shard.state_dict(), file := io.BytesIO())
                states.append(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        return rows

    rows = flat(global_batches(each(shards, run)))
    assert len(dict(rows)) == len(rows)
    return (dict(rows), states[0]) if steps else dict(rows)


def load(shards, state):
    each(shards, lambda shard, _: shard.load_state_dict(state))
    return shards


@fractions
def test_random_transforms_are_drawn_again_and_balanced_and_resume(fraction, log):
    dataset = numbered(ROWS).map(lambda row: {**row, "noise": np.random.default_rng().random()})
    shards = shards_of(dataset, 2, fraction)
    first, second, (third, state) = epoch_of(shards), epoch_of(shards), epoch_of(shards, 7)
    assert sorted(first) == sorted(second) == sorted(third) == list(range(ROWS))
    assert len({*first.values(), *second.values(), *third.values()}) == 3 * ROWS
    assert shards[0].metrics()["batch_noise"] < 0.2 and not warnings_in(log)
    assert list(epoch_of(load(shards_of(dataset, 2, fraction), state))) == list(third)[7 * 40 :]


@pytest.mark.parametrize(("fraction", "method"), [(None, "map"), (1, "map_batches"), (0.3, "map")])
def test_deterministic_transforms_run_about_once(fraction, method, tmp_path):
    def counted(rows):
        with open(tmp_path / uuid.uuid4().hex if method != "map" else tmp_path / "rows", "ab") as file:
            file.write(bytes(np.size(rows["id"])))
        return rows

    shards = shards_of(getattr(numbered(ROWS, 12), method)(counted), 2, fraction)
    assert all(sorted(epoch_of(shards)) == list(range(ROWS)) for _ in range(4))
    assert ROWS < sum(file.stat().st_size for file in tmp_path.iterdir()) <= 1.34 * ROWS


def test_no_read_is_wasted_on_finding_random_rows_behind_a_shuffle(tmp_path):
    def noted(batch):
        with open(tmp_path / "noise", "ab") as file:
            file.write((batch := noisy(batch))["noise"].tobytes())
        return batch

    shards = shards_of(numbered(ROWS, 1).map_batches(noted, batch_size=None).random_shuffle(), 2, id_column="id")
    delivered = [set(epoch_of(shards).values()) for _ in range(2)]
    assert delivered == list(map(set, np.fromfile(tmp_path / "noise", count=2 * ROWS).reshape(2, -1)))


@pytest.mark.parametrize("reread", [True, False])
def test_the_user_may_decide(reread, tmp_path):
    def marked(batch):
        (tmp_path / uuid.uuid4().hex).touch()
        return batch if reread else noisy(batch)

    dataset = numbered(ROWS, 1).map_batches(marked, batch_size=None)
    shards = shards_of(dataset, 2, reread=reread)
    first, (second, state), third = epoch_of(shards), epoch_of(shards, 3), epoch_of(shards)
    assert first == second == third and len(list(tmp_path.iterdir())) in ((3, 4) if reread else (1,))
    assert list(epoch_of(load(shards_of(dataset, 2, reread=reread), state))) == list(second)[3 * 40 :]


@pytest.mark.smoke
def test_a_random_branch_behind_a_steady_one_is_found():
    steady = ray.data.range(ROWS).map_batches(lambda batch: {**batch, "noise": batch["id"] * 1.0})
    shards = shards_of(steady.union(ray.data.range(40).map_batches(lambda b: noisy({"id": b["id"] + ROWS}))), 2)
    assert len({*epoch_of(shards).values(), *epoch_of(shards).values()}) == ROWS + 80


@pytest.mark.parametrize("shuffle", ["random_shuffle", "randomize_block_order"])
@pytest.mark.parametrize("random", [False, True])
def test_a_leftover_shuffle_does_no_harm(shuffle, random, log):
    dataset = getattr(numbered(ROWS, 6).map_batches(noisy) if random else numbered(ROWS, 6), shuffle)()
    options = {"cost": "cost", "id_column": "id" if random else None}
    shards = shards_of(dataset, 2, **options)
    first, (second, state), third = epoch_of(shards), epoch_of(shards, 5), epoch_of(shards)
    assert (first == second) != random and shards[0].metrics()["batch_noise"] < 0.2 and not warnings_in(log)
    others = load(shards_of(dataset, 2, **options), state)
    assert list(epoch_of(others)) == list(second)[5 * 40 :] and list(epoch_of(others)) == list(third)


@pytest.mark.parametrize("kind", ["filter", "shuffle"])
def test_rows_that_cannot_be_matched_are_shuffled_and_one_message_says_why(kind, log):
    dataset = numbered(ROWS).map_batches(noisy)
    dataset = dataset.map_batches(halved) if kind == "filter" else dataset.random_shuffle()
    shards = shards_of(dataset, 2)
    first, second, (third, state) = epoch_of(shards), epoch_of(shards), epoch_of(shards, 2)
    for rows in (first, second, third):
        assert len(rows) == ROWS if kind == "shuffle" else 500 < len(rows) < 700
    assert len({*first.values(), *second.values(), *third.values()}) == len(first) + len(second) + len(third)
    assert abs(np.corrcoef(list(third), np.arange(len(third)))[0, 1]) < 0.2
    assert ["no balancing" in record.message and "id_column" in record.message for record in warnings_in(log)] == [True]
    others = load(shards_of(dataset, 2), state)
    assert others[0].epoch == 2 and len(epoch_of(others)) > (500 if kind == "filter" else ROWS - 1)


def test_a_budget_holds_when_the_costs_are_random():
    def cropped(batch):
        return {"id": batch["id"], "cost": np.random.default_rng().integers(1, 60, len(batch["id"]))}

    dataset = numbered(ROWS).map_batches(cropped)
    shards = shards_of(dataset, 2, cost="cost")
    epoch_of(shards, max_cost=200)
    rows, state = epoch_of(shards, 4, max_cost=200)
    rest = epoch_of(load(shards_of(dataset, 2, cost="cost"), state), max_cost=200)
    assert len(rest) < ROWS - 8 and set(rest) == set(list(rows)[ROWS - len(rest) :])


def test_a_state_loads_on_the_same_rows_in_any_order_duplicates_included():
    ids = np.arange(300) // 3

    def shards_for(order, blocks, kind="int64", **options):
        parts = np.array_split(ids[order], blocks)
        tables = [pa.table({"id": part, "v": part.astype(kind if i else "int64")}) for i, part in enumerate(parts)]
        return shards_of(ray.data.from_arrow(tables), 1, **options)

    (shard,), states = shards_for(np.arange(300), 2), []
    one_pass(shard, batch_size=7)
    expected = one_pass(shard, lambda _: states.append(shard.state_dict()), batch_size=7)[9:]
    expected, shuffled = [expected, one_pass(shard, batch_size=7)], np.random.default_rng(0).permutation(300)
    (other,) = load(shards_for(shuffled, 5, "float32"), states[8])
    assert one_pass(other, lambda _: states.append(other.state_dict()), batch_size=7) == expected[0]
    assert one_pass(other, batch_size=7) == expected[1]
    assert one_pass(load([shard], states[-3])[0], batch_size=7) == expected[0][-2:]
    with pytest.raises(ValueError, match=r"other data.*data: saved"):
        load(shards_for(np.maximum(shuffled, 3), 2), states[8])


def test_other_data_is_refused_under_random_transforms_too():
    _, state = epoch_of(shards_of(numbered(ROWS).map_batches(noisy), 2), 1)
    other = numbered(ROWS).map_batches(lambda batch: noisy({**batch, "cost": batch["cost"] + 1}))
    with pytest.raises(ValueError, match="other data"):
        load(shards_of(other, 2), state)


def slowly(folder, files=8):
    def gate(batch):
        while batch["id"][0] > ROWS / 2 and not (folder / "open").exists():
            time.sleep(0.05)
        return batch

    return ray.data.range(ROWS + 3, override_num_blocks=files).map_batches(gate, batch_size=None)


@pytest.mark.parametrize("fraction", [None, 0.3])
def test_a_streamed_first_epoch_trains_before_the_read_has_ended(fraction, tmp_path):
    shards, states = shards_of(slowly(tmp_path), 2, fraction, stream_first_epoch=True), []
    assert shards[0].schema().names == ["id"]

    def run(shard, rank):
        def after_step(steps):
            if len(steps) == 10:
                (tmp_path / "open").touch()
                states.append(shard.state_dict())

        return one_pass(shard, after_step, batch_size=20)

    first = global_batches(each(shards, run))
    assert flat(first) == list(range(ROWS + 3)) and shards[0].metrics()["rows_without_sketch"] == 0
    assert sorted(epoch_of(shards)) == list(range(ROWS + 3)) and shards[0].metrics()["batch_noise"] < 0.2
    others = load(shards_of(slowly(tmp_path), 2, fraction, stream_first_epoch=True), states[0])
    assert list(epoch_of(others)) == flat(first[10:])


def test_a_fault_in_a_later_or_streamed_read_reaches_the_loop(tmp_path):
    def failing(batch):
        assert not (tmp_path / "broken").exists(), "the storage is gone"
        return noisy(batch)

    (shard,) = shards_of(numbered(ROWS).map_batches(failing), 1)
    (tmp_path / "broken").touch()
    one_pass(shard)
    for each_shard in (shard, *shards_of(numbered(ROWS).map_batches(failing), 1, stream_first_epoch=True)):
        with pytest.raises(Exception, match="the storage is gone"):
            one_pass(each_shard)


def test_the_wait_for_the_first_read_shows_progress(log, monkeypatch):
    monkeypatch.setattr(ingest, "PROGRESS_S", 0.2)
    shards_of(numbered(ROWS).map_batches(lambda batch: time.sleep(0.7) or batch), 1)
    assert "rows so far" in log.text and "MB are in the object store" in log.text

"""On a real Ray cluster of three nodes."""

import threading
import time
from itertools import product

import faults
import numpy as np
import pyarrow as pa
import pytest
import ray
from forked_workers import forked_workers
from local_ray import local_cluster, private_home
from ranks import each, eventually, flat, global_batches, numbered, one_pass, our_actors, reader_of, shards_of
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_grab import Thin, UniMax
from ray_grab.data import spread
from ray_grab.order.planner import Planner
from ray_grab.order.rules import TreeBalance
from ray_grab.order.sketches import Sketches
from ray_grab.order.steps import Batching, Plan


@pytest.fixture(scope="module")
def cluster():
    config = {"health_check_period_ms": 1000, "health_check_failure_threshold": 3}
    with private_home(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "20")
        with forked_workers(), local_cluster(3, config, object_store_memory=400_000_000) as cluster:
            yield cluster


def node_ids():
    return [node["NodeID"] for node in ray.nodes()]


def test_no_node_pulls_the_whole_dataset(cluster, actors):
    def widen(batch):
        return {"id": batch["id"], "wide": np.repeat(batch["id"][:, None], 256, axis=1)}

    @ray.remote(num_cpus=0)
    def consume(shard):
        steps = []
        for batch in shard.iter_batches(batch_size=100):
            assert (batch["wide"] == batch["id"][:, None]).all()
            steps.append(batch["id"].tolist())
        return steps

    dataset = ray.data.range(30_000, override_num_blocks=24).map_batches(widen)
    shards = shards_of(dataset, 3, nodes=node_ids(), balance="random")
    places = [NodeAffinitySchedulingStrategy(node, soft=False) for node in node_ids()]
    steps = ray.get([consume.options(scheduling_strategy=p).remote(s) for p, s in zip(places, shards, strict=True)])
    assert sorted(flat(global_batches(steps))) == list(range(30_000))
    reader = ray.get(ray.get(shards[0]._spec.coordinator.stored.remote())[0]).reader
    blocks = flat(ray.get(store.refs.remote(0)).values() for store in reader.stores)
    held = dict.fromkeys(node_ids(), 0)
    for location in ray.experimental.get_object_locations(blocks).values():
        for node in location["node_ids"]:
            held[node] += location["object_size"]
    assert all(0.2 < size / (30_000 * 257 * 8) < 0.5 for size in held.values())


def test_the_coordinator_stays_here_and_preprocessing_goes_where_the_dataset_may(cluster, actors):
    def slow(batch):
        time.sleep(0.03)
        return {**batch, "node": [ray.get_runtime_context().get_node_id()] * len(batch["id"])}

    dataset, here = ray.data.range(6000), ray.get_runtime_context().get_node_id()
    dataset.context.execution_options.label_selector = {"place": "2"}
    (shard,) = shards_of(dataset, 1, balance="random", per_epoch_preprocessor=slow)
    (allowed,) = [node["NodeID"] for node in ray.nodes() if node["Labels"].get("place") == "2"]
    assert {batch["node"][0] for batch in shard.iter_batches(batch_size=200)} == {here, allowed}
    more = [shards_of(numbered(9), 1, nodes=[allowed]) for _ in range(2)]
    homes = [actor["Address"]["NodeID"] for actor in our_actors() if actor["ActorClassName"] == "Coordinator"]
    assert homes == [here] * (1 + len(more))


def test_ordering_fans_out_when_it_keeps_the_workers_waiting(cluster, actors):
    count, vectors = 200_000, np.random.default_rng(0).standard_normal((1009, 1024), dtype=np.float32)
    (shard,), tasks = shards_of(ray.data.range(count), 1), 0
    for batch in shard.iter_batches(batch_size=256):
        shard.report_sketches(vectors[batch["id"] % 1009])
    for epoch in range(1, 12):  # on a busy machine, some epochs take so long that planning keeps no one waiting
        received = np.concatenate([batch["id"] for batch in shard.iter_batches(batch_size=256)])
        if epoch > 1 and tasks:
            break
        tasks = shard.metrics()["ordering_tasks"]
    assert tasks > 0
    sketches = Sketches.encode(vectors).take(np.arange(count) % 1009)
    windows = Planner(count, TreeBalance(), 0).windows(epoch, Batching(1, 256), sketches, None)[1]
    assert (received == Plan.join([window.plan() for window in windows]).rows).all()


def seated(shards, function):
    """`function(shard, rank)` on each rank's own node."""
    task = ray.remote(num_cpus=0)(function)
    places = [NodeAffinitySchedulingStrategy(node, soft=False) for node in node_ids()]
    return ray.get([task.options(scheduling_strategy=places[r]).remote(shard, r) for r, shard in enumerate(shards)])


def test_a_ranks_own_rows_do_not_depend_on_the_ids_of_the_nodes(cluster, actors):
    def run(shard, _):
        steps, vectors = [], np.random.default_rng(0).standard_normal((3000, 64))
        for _ in range(2):
            for batch in shard.iter_batches(batch_size=20):
                shard.report_sketches(vectors[batch["id"]])
                steps.append(batch["id"].tolist())
        return steps

    first, second = (each(shards_of(numbered(3000), 3, nodes=ids), run) for ids in (node_ids(), node_ids()[::-1]))
    assert first == second and np.mean(np.array(first[0][50:]) < 1000) > 0.8


def test_nodes_get_equal_parts_and_chunks_are_whole_however_many_a_round_pulls(cluster, actors):
    def run(shard, rank):
        next(iter(shard.iter_batches()))
        reader, rng = reader_of(shard), np.random.default_rng(rank)
        homes = reader.homes.locate(np.arange(len(table)))[0]
        for away, most in product([0, 0.02, 0.7, 1], [1, 40, 10**6]):
            odds = np.where(homes == reader.nodes.index(node_ids()[rank]), 1 - away, away / 2)
            rows, edges = rng.choice(len(table), 300, p=odds / odds.sum()), np.array([0, 1, 5, 90, 91, 200, 300])
            for chunk, part in zip(reader.chunks(rows, edges, most), np.split(rows, edges[1:-1]), strict=True):
                assert chunk.to_block().equals(table.take(part))
        return reader.homes.counts.tolist()

    ids = np.arange(6000)
    table = pa.table({"id": ids, "text": [f"{row:020}" for row in ids], "pair": [{"a": row} for row in ids]})
    dataset = ray.data.from_arrow([table.take(part) for part in np.split(ids, 12)])
    assert seated(shards_of(dataset, 3, nodes=node_ids(), balance="random"), run) == [[2000] * 3] * 3


@pytest.mark.parametrize(
    "options",
    [
        {"fraction": 2e-3},
        {"thin": Thin(0.5, "weight"), "cost": "cost", "group_size": 500},
        {"mix": UniMax("source", 7000, max_repeats=4, epochs=3)},
        {"stream_first_epoch": True},
    ],
    ids=["streaming", "thinned", "mixed", "streamed first"],
)
def test_sketches_on_the_nodes_give_the_order_and_figures_that_the_coordinators_do(cluster, actors, options):
    def run(shard, _):
        passes = [one_pass(shard, batch_size=16, drop_last=True) for _ in range(3)]
        return passes, {name: value for name, value in shard.metrics().items() if name.endswith(("noise", "sketch"))}

    shards = [shards_of(numbered(3001, 6), 3, nodes=node_ids(), spread=x, **options) for x in (False, True)]
    (central, _, _), (found, _, _) = (each(ranks, run) for ranks in shards)
    assert found[0] == central[0] and found[1] == pytest.approx(central[1], 1e-3) and found[1]["batch_noise"] < 0.9
    assert shards[1][0].metrics()["ordering_tasks"] > 0


def test_a_large_job_keeps_sketches_beside_its_rows_deals_locally_and_resumes_from_parts(cluster, actors, tmp_path):
    count, vectors = 270_000, np.random.default_rng(0).standard_normal((9973, 256), dtype=np.float32)

    def train(shard, epochs, size, save_at=None):
        steps = []
        for epoch in range(shard.epoch, epochs):
            for batch in shard.iter_batches(batch_size=size):
                shard.report_sketches(vectors[batch["id"] % 9973] + epoch)
                steps.append(batch["id"].tolist())
                if len(steps) == save_at:
                    shard.save_state(tmp_path)
        return steps, shard.metrics()

    def held():
        return sum(table.count for table in spread._Here.tables.values() if "codes" in table.arrays)

    ids = np.arange(count)
    shards = shards_of(ray.data.from_arrow([pa.table({"id": x}) for x in np.split(ids, 27)]), 3, nodes=node_ids())
    steps, metrics = zip(*seated(shards, lambda shard, _: train(shard, 3, 200, 450 + 100)), strict=True)
    assert all(each["remote_share"] < 0.2 and each["rows_without_sketch"] == 0 for each in metrics)
    assert len(list(tmp_path.iterdir())) == 1 + 2

    shuffled = np.split(np.random.default_rng(0).permutation(ids), 9)
    others = shards_of(ray.data.from_arrow([pa.table({"id": x}) for x in shuffled]), 2, nodes=node_ids()[:2])
    each(others, lambda shard, _: train(shard, 1, 30_000))
    each(others, lambda shard, _: shard.load_state(tmp_path))
    resumed, _ = zip(*each(others, lambda shard, _: train(shard, 3, 300)), strict=True)
    assert list(map(set, global_batches(resumed))) == list(map(set, global_batches(steps)[550:]))
    rows = ray.get([store.serve.remote(node, held) for node, store in enumerate(reader_of(others[0]).stores)])
    assert sum(rows) == count and min(rows) > count / 3


def test_an_elastic_run_survives_the_loss_of_a_node(cluster, tmp_path):
    def remove_a_node():
        if eventually((tmp_path / "fault-36").exists, 200):
            cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)

    threading.Thread(target=remove_a_node, daemon=True).start()
    scaling = {"resources_per_worker": {"CPU": 1, "seat": 1}, "elastic_resize_monitor_interval_s": 5}
    result = faults.fit(tmp_path, {36: "node"}, workers=(2, 3), scaling=scaling)
    assert [ranks for _, ranks, _ in result["log"]] == [3] * 33 + [2] * 45
    assert eventually(lambda: not our_actors())

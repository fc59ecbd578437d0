"""Watching changes nothing, and no sketch lands on the wrong row, in the loops that people write."""

import copy
import io
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from loops import ahead
from models import resnet18
from sketching import DEVICES, Rig, assert_close, oracle
from torch import nn
from torch.utils.checkpoint import checkpoint

ROWS, SIZE = 22, 4


@pytest.fixture(autouse=True, params=DEVICES)
def device(request):
    torch.manual_seed(0)
    torch.set_default_device(None if request.param == "cpu" else request.param)
    yield request.param
    torch.set_default_device(None)


class Net(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(6, 9), nn.Linear(9, 9), nn.Linear(9, 2)
        self.reentrant = reentrant

    def block(self, x):
        return self.middle(x).tanh()

    def forward(self, x):
        x = self.first(x).relu_()
        x = self.block(x) if self.reentrant is None else checkpoint(self.block, x, use_reentrant=self.reentrant)
        return self.last(x)


def loss_of(model, x):
    return model(x).float().sin().mean()


def setting(reentrant=None):
    model, x = Net(reentrant), torch.randn(ROWS, 6)
    return model, x, oracle(model, list(model.children()), lambda x: loss_of(model, x), [x])


def assert_rows(sketches, expected, rows, tolerance=1e-3):
    assert sorted(sketches) == list(rows)
    assert_close(np.stack([sketches[row] for row in rows]), expected[list(rows)], tolerance)


traced_or_not = pytest.mark.parametrize("convert", [lambda x: x, lambda x: x + 0], ids=["traced", "converted"])


@traced_or_not
@pytest.mark.parametrize("skipped", [{0}, {2, 3}, {5}])
def test_skipped_batches(convert, skipped):
    model, x, expected = setting()
    rig = Rig(model)
    for step, (batch,) in enumerate(rig.batches(x, size=SIZE)):
        if step not in skipped:
            loss_of(model, convert(batch)).backward()
    assert_rows(rig.end(), expected, [row for row in range(ROWS) if row // SIZE not in skipped])


@traced_or_not
def test_reading_ahead(convert):
    model, x, expected = setting()
    rig = Rig(model)
    for step, (batch,) in enumerate(ahead(rig.batches(x, size=SIZE))):
        loss_of(model, convert(batch)).backward()
        assert rig.step() == step + 1
    assert_rows(rig.end(), expected, range(ROWS))


def test_a_prefetcher_that_converts():
    model, x, expected = setting()
    rig = Rig(model)
    for batch in ahead(batch + 0 for (batch,) in rig.batches(x, size=SIZE)):
        loss_of(model, batch).backward()
    assert_rows(rig.end(), expected, range(ROWS))


@traced_or_not
def test_evaluation_in_mid_epoch(convert):
    model, x, expected = setting()
    rig = Rig(model)
    for (batch,) in rig.batches(x, size=SIZE):
        model(torch.randn(SIZE, 6))
        loss = loss_of(model, convert(batch))
        with torch.inference_mode():
            model(torch.randn(SIZE, 6))
        loss.backward()
    assert_rows(rig.end(), expected, range(ROWS))


def test_a_backward_pass_on_other_data_is_not_credited():
    model, x, expected = setting()
    rig = Rig(model)
    for step, (batch,) in enumerate(rig.batches(x, size=SIZE)):
        loss_of(model, batch + 0 if step < 2 else batch).backward()
        loss_of(model, torch.randn(SIZE, 6)).backward()
    assert_rows(rig.end(), expected, range(ROWS))


@traced_or_not
def test_accumulation_over_slices_and_over_batches_with_clipping(convert):
    model, x, expected = setting()
    rig = Rig(model)
    for (batch,) in rig.batches(x, size=SIZE):
        for part in reversed(convert(batch).chunk(2)):
            loss_of(model, part).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    assert_rows(rig.end(), expected, range(ROWS))
    rig = Rig(model)
    sum(loss_of(model, convert(batch)) for (batch,) in rig.batches(x, size=SIZE)).backward()
    assert_rows(rig.end(), expected, range(ROWS))


def test_a_reused_input_buffer_and_a_summed_loss():
    model, x, expected = setting()
    rig, buffer = Rig(model, reduction="sum"), torch.zeros(2, 6)
    for (batch,) in rig.batches(x, size=2):
        (loss_of(model, buffer.copy_(batch)) * 2).backward()
    assert_rows(rig.end(), expected, range(ROWS))


def test_layers_called_without_the_model():
    model, x, expected = setting()
    rig = Rig(model)
    for (batch,) in rig.batches(x, size=SIZE):
        loss_of(model.forward, batch).backward()
    assert_rows(rig.end(), expected, range(ROWS))


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(reentrant):
    model, x, expected = setting(reentrant)
    rig = Rig(model)
    for (batch,) in rig.batches(x, size=SIZE):
        loss_of(model, batch).backward()
    assert_rows(rig.end(), expected, range(ROWS))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_and_a_scaler_that_overflows(dtype, device):
    model, x, expected = setting()
    scaler = torch.amp.GradScaler(device, init_scale=256, growth_interval=1, enabled=dtype == torch.float16)
    rig, optimizer = Rig(model), torch.optim.SGD(model.parameters(), lr=0)
    for step, (batch,) in enumerate(rig.batches(x, size=SIZE)):
        optimizer.zero_grad()
        with torch.autocast(device, dtype):
            loss = loss_of(model, batch)
        scaler.scale(loss * (float("inf") if step == 2 else 1)).backward()
        if scaler.is_enabled():
            scaler.step(optimizer)
            scaler.update()
    finite = {row: sketch for row, sketch in rig.end().items() if np.isfinite(sketch).all()}
    assert_rows(finite, expected, [row for row in range(ROWS) if row // SIZE != 2], 0.05)
    assert all(np.isfinite(moment).all() and moment.any() for moment in rig.report.moments.values())


def gradients(model, loss):
    model.zero_grad()
    loss().backward()
    return [parameter.grad.clone() for parameter in model.parameters()]


@pytest.mark.parametrize(
    ("backend", "first", "reentrant"),
    [("aot_eager", "compile", None), ("aot_eager", "watch", False), ("inductor", "compile", None)],
)
def test_compile_before_or_after_watch(backend, first, reentrant):
    model, x, expected = setting(reentrant)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    before = gradients(model, lambda: loss_of(compiled, x[:SIZE]))
    rig = Rig(compiled if first == "compile" else model)
    compiled = compiled if first == "compile" else torch.compile(model, backend=backend, fullgraph=True)
    after = [gradients(model, lambda b=b: loss_of(compiled, b)) for (b,) in rig.batches(x, size=SIZE)]
    assert_rows(rig.end(), expected, range(ROWS))
    assert all(map(torch.equal, before, after[0]))


@pytest.mark.parametrize("compile_at", [None, 0, 3])
def test_hooks_rest_between_sampled_steps_and_come_back(compile_at):
    model, x, expected = setting()
    rig, run, hooked = Rig(model), model, []
    rig.briefing = replace(rig.briefing, fresh=False, sample_every=4)
    for step, (batch,) in enumerate(rig.batches(x, size=SIZE)):
        run = torch.compile(model, backend="aot_eager") if step == compile_at else run
        hooked.append(bool(model.last._forward_hooks))
        loss_of(run, batch).backward()
    assert rig.end() == {} and rig.report.moments["2.rows"] == 2 * SIZE
    assert hooked == [step % 4 == 0 or (compile_at is not None and step > compile_at) for step in range(6)]
    rig.briefing = replace(rig.briefing, fresh=True, sample_every=1)
    for (batch,) in rig.batches(x, size=SIZE):
        loss_of(run, batch).backward()
    assert_rows(rig.end(), expected, range(ROWS))


def stock_models():
    gpt2 = transformers.GPT2Config(vocab_size=60, n_embd=16, n_layer=2, n_head=2, n_positions=8)
    bert = transformers.BertConfig(vocab_size=60, hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    ids, spectral = torch.randint(0, 60, (8, 6)), nn.utils.parametrizations.spectral_norm
    yield resnet18(), torch.randn(8, 3, 32, 32), loss_of
    yield transformers.GPT2LMHeadModel(gpt2), ids, lambda model, x: model(x, labels=x).loss
    yield transformers.BertForMaskedLM(bert), ids, lambda model, x: model(x, labels=x).loss
    yield nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.randn(8, 3, 8), loss_of
    yield nn.Sequential(spectral(nn.Linear(6, 6)), nn.Linear(6, 1)), torch.randn(8, 6), loss_of


@pytest.mark.parametrize("layers", [None, "all"])
def test_gradients_buffers_and_random_state_are_bit_identical(layers):
    torch.backends.cudnn.deterministic = True
    for plain, x, loss in stock_models():
        watched, results = copy.deepcopy(plain), []
        for model in (plain, watched):
            torch.manual_seed(1)
            np.random.seed(1)
            rig = Rig(model, layers=layers) if model is watched else None
            for (batch,) in rig.batches(x, size=4) if rig else zip(x.split(4)):
                loss(model, batch).backward()
            assert rig is None or np.abs(rig.matrix()).max(axis=1).min() > 0
            grads = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
            results.append([*grads, *model.buffers(), torch.rand(3), torch.tensor(np.random.rand())])
        assert all(map(torch.equal, *results))


def test_copies_of_a_watched_model_are_not_watched():
    model, x, expected = setting()
    rig, file = Rig(model), io.BytesIO()
    for (batch,) in rig.batches(x, size=SIZE):
        loss_of(copy.deepcopy(model), batch).backward()
        loss_of(model, batch).backward()
        torch.save(model, file)
    assert_rows(rig.end(), expected, range(ROWS))


def test_a_sketch_does_not_depend_on_where_a_checkpoint_fell(device, request):
    torch.use_deterministic_algorithms(device == "cuda")
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    model, x = nn.Sequential(nn.Linear(300, 200), nn.ReLU(), nn.Linear(200, 7)), torch.randn(4400, 300)
    results = []
    for pause in (None, 1, 7):
        rig = Rig(model)
        for step, (batch,) in enumerate(rig.batches(x, size=13)):
            loss_of(model, batch).backward()
            if pause and step % 50 == pause:
                rig.step()
        results.append(rig.matrix())
    assert (results[0] == results[1]).all() and (results[0] == results[2]).all()


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU")
def test_no_step_waits_for_the_gpu():
    for model, x, loss in [(Net(), torch.randn(8, 6), loss_of), *stock_models()][:2]:
        model, x = model.cuda(), x.cuda().repeat_interleave(200, dim=0)
        rig, scaler = Rig(model, layers="all"), torch.amp.GradScaler(init_scale=4)
        scaler.scale(x)
        torch.cuda.set_sync_debug_mode("error")
        try:
            for (batch,) in rig.batches(x, size=64):
                with torch.autocast("cuda", torch.float16):
                    value = loss(model, batch)
                scaler.scale(value).backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert len(rig.end()) == len(x)

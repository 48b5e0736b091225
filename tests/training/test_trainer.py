import copy

import pytest
import torch
from helpers import MODES, arguments, trainer_for
from transformers import Trainer

from hf_timestamp import TimelineDataset, TimestampCollator, TimestampTrainer, add_timestamps, evaluate


@pytest.mark.parametrize(
    ("mode", "options"), [(mode, {}) for mode in MODES] + [("both", {"encoding": "paper000", "angles": "paper003"})]
)
def test_every_new_parameter_changes(backbone, corpus, tmp_path, mode, options):
    model, processor = add_timestamps(backbone(), mode, corpus=corpus, **options)
    before = copy.deepcopy(dict(model.time_channel.named_parameters()))
    trainer = trainer_for(model, processor, corpus, arguments(tmp_path))
    trainer.train()
    assert [name for name, p in model.time_channel.named_parameters() if torch.equal(p, before[name])] == []
    assert (model.time_channel.source_table.weight != before["source_table.weight"]).any(dim=1).all()  # "unknown" too
    logged = trainer.state.log_history[0]
    assert ("lambda" in logged) == (mode in ("rotation", "both"))
    assert ("gate_periodic" in logged) == (mode in ("embedding", "both"))


def test_time_parameters_have_their_own_rate_and_no_decay(convert, corpus, tmp_path):
    model, processor = convert()
    args = arguments(tmp_path, learning_rate=1e-5, weight_decay=0.1)
    rates = {"time_learning_rate": 0.02, "angle_learning_rate": 5e-4}
    groups = trainer_for(model, processor, corpus, args, **rates).create_optimizer().param_groups
    found = {weight: (group["lr"], group["weight_decay"]) for group in groups for weight in group["params"]}
    channel = model.time_channel
    assert {found[weight][1] for weight in channel.parameters()} == {0}
    assert {found[weight][0] for weight in set(model.parameters()) - set(channel.parameters())} == {1e-5}
    assert found[channel.projection.weight][0] == found[channel.source_table.weight][0] == 0.02
    assert found[channel.angles.head.weight][0] == 5e-4
    assert found[channel.lexicon.slopes][0] == pytest.approx(0.06)


@pytest.mark.parametrize("mode", ["embedding", "rotation"])
def test_a_model_learns_what_depends_on_the_date(backbone, corpus, tmp_path, mode):
    torch.manual_seed(0)
    model, processor = add_timestamps(backbone(), mode, corpus=corpus, cycles=[], sources=[])
    contexts = TimelineDataset(corpus, processor, 32, "single")
    args = arguments(tmp_path, max_steps=250, learning_rate=3e-3, logging_steps=1000)
    TimestampTrainer(model, args, train_dataset=contexts, processing_class=processor, angle_learning_rate=3e-3).train()
    scores = evaluate(model, processor, corpus, sampling="single")
    assert scores["loss"] + 0.015 < min(scores["loss_time_unknown"], scores["loss_shuffled_dates"])


def test_a_stock_trainer_trains_the_time_channel(convert, corpus, tmp_path):
    model, processor = convert()
    before = model.time_channel.angles.omega.clone()
    contexts, collator = TimelineDataset(corpus, processor, 32), TimestampCollator(processor)
    args = arguments(tmp_path, per_device_eval_batch_size=1000)  # one batch, so its mean is that of all the tokens
    trainer = Trainer(model=model, args=args, train_dataset=contexts, data_collator=collator)
    trainer.train()
    assert not torch.equal(model.time_channel.angles.omega, before)
    found = trainer.evaluate(TimelineDataset(corpus, processor, 32, dropout=0))["eval_loss"]
    scores = evaluate(model, processor, corpus, 32)
    assert found == pytest.approx(scores["loss"], abs=1e-5)
    assert min(abs(found - scores[control]) for control in ("loss_shuffled_dates", "loss_time_unknown")) > 1e-3


@pytest.mark.parametrize(
    ("options", "unclipped"),
    [({}, {"lexicon"}), ({"generator": "decay"}, {"lexicon", "generator"}), ({"encoding": "paper000"}, {"bank"})],
)
def test_clipping_leaves_out_the_parts_whose_gradients_are_on_another_scale(
    convert, corpus, tmp_path, options, unclipped
):
    model, processor = convert(corpus=corpus, **options)
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    trainer_for(model, processor, corpus, arguments(tmp_path, max_grad_norm=0.5))._clip_grad_norm(model)
    kept = {name for name, weight in model.named_parameters() if (weight.grad == 1).all()}
    assert {name.split(".")[-2] for name in kept} == unclipped
    clipped = torch.cat([weight.grad.flatten() for name, weight in model.named_parameters() if name not in kept])
    assert clipped.norm().item() == pytest.approx(0.5, rel=1e-3)


def test_fp16_gradients_are_unscaled_once_under_fsdp2(convert, corpus, tmp_path, monkeypatch):
    model, processor = convert(corpus=corpus)
    trainer = trainer_for(model, processor, corpus, arguments(tmp_path, max_grad_norm=1e9))
    accelerator, scaler = trainer.accelerator, torch.amp.GradScaler("cpu", init_scale=8.0)
    accelerator.prepare(trainer.create_optimizer())
    scaler.scale(sum(weight.sum() for weight in model.parameters())).backward()
    trainer.is_fsdp_enabled, accelerator.native_amp, accelerator.scaler = True, True, scaler
    for name, value in {"distributed_type": "FSDP", "is_fsdp2": True, "mixed_precision": "fp16"}.items():
        monkeypatch.setattr(type(accelerator), name, value)
    trainer._clip_grad_norm(model)
    assert all((weight.grad == 1).all() for weight in model.parameters())


def test_gradient_accumulation_changes_nothing(convert, corpus, tmp_path):
    losses = []
    for size, steps in ((8, 1), (2, 4)):
        args = arguments(tmp_path, per_device_train_batch_size=size, gradient_accumulation_steps=steps)
        losses.append(trainer_for(*convert(), corpus, args).train().training_loss)
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


def test_a_non_finite_loss_stops_the_run(convert, corpus, tmp_path):
    model, processor = convert()
    model.time_channel.angles.omega.data[0] = float("nan")
    with pytest.raises(FloatingPointError, match="loss is not finite .* at step 1"):
        trainer_for(model, processor, corpus, arguments(tmp_path)).train()

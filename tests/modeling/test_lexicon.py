"""The lexicon: logits that follow the time directly."""

import math

import pytest
import torch
from helpers import close, gap, posts, us
from transformers import AutoModelForCausalLM

from hf_timestamp import (
    UNKNOWN_TIME,
    TimelineDataset,
    TimestampForEventLabels,
    add_timestamps,
    load_corpus,
    start_time_channel,
)
from hf_timestamp.conversion.backbone_checks import SHIFTED_SHARE
from hf_timestamp.modeling.time_channel import TimeChannel
from hf_timestamp.settings import RunSettings


def test_it_holds_the_commonest_tokens_and_moves_only_their_logits(backbone):
    frame = posts()
    corpus = load_corpus(frame.assign(body=["ab" + "c" * (number % 2) for number in frame.index]))
    model, processor = add_timestamps(backbone(), corpus=corpus, lexicon_size=3)
    start_time_channel(model, TimelineDataset(corpus, processor, 32))
    inputs = processor("abc", "2015", return_tensors="pt")
    before = model(**inputs).logits
    model.time_channel.lexicon.log_ratios.normal_()
    moved = (model(**inputs).logits != before).any(dim=1)[0].nonzero()[:, 0]
    assert processor.decode(moved) == "</s>ab"


@pytest.mark.parametrize("repeats", [1, 60])  # few times get rows of their own, and many share the table's
def test_it_follows_its_formula(convert, repeats):
    model, _ = convert("embedding")
    lexicon, config = model.time_channel.lexicon, model.config
    places = [-1, 0, 1 / 8 + 1 / 192, 1 + 1 / 16]
    times = torch.tensor([config.origin_us + round(place * config.range_us) for place in places] + [0]).repeat(repeats)
    states = torch.randn(1, 5, 32)
    bias = lexicon(times, times != 0, torch.arange(5)[None]).add_to(torch.zeros(1, 5, 259), states)
    coarse, fine = lexicon.log_ratios.split([9, 97])
    by_level = [
        (coarse[0], 0 * fine[0]),
        (coarse[0], fine[0]),
        (coarse[1].lerp(coarse[2], 1 / 24), (fine[12] + fine[13]) / 2),
        (coarse[8], fine[96] / math.e),
        (0 * coarse[0], 0 * fine[0]),
    ]
    gains = lexicon.gains * (1 + config.state_scale * states[0] @ lexicon.slopes.T)
    close(bias[0], torch.stack([gain @ torch.stack(levels) for gain, levels in zip(gains, by_level, strict=True)]))


def test_a_learned_one_is_a_broken_line_that_holds_still_outside_the_range(convert, corpus):
    model = TimestampForEventLabels.from_language_model(convert("embedding", corpus=corpus, time_range=None)[0], ["a"])
    knots = model.config.knots_us
    times = torch.tensor([us("1900"), knots[0], knots[3], (knots[3] + knots[4]) // 2, knots[4], knots[-1], us("2100")])
    times = torch.cat([times, torch.tensor([UNKNOWN_TIME])])
    features = model.time_channel.lexicon(times, times != UNKNOWN_TIME, torch.arange(8)).features
    close(features[[0, 3, 6]], torch.stack([features[1], (features[2] + features[4]) / 2, features[5]]))
    assert (features[4] - features[2]).round().tolist() == [0] * 4 + [1] + [0] * 7
    assert features[7].tolist() == [1] + [0] * 11


def test_it_reaches_generation_labels_and_checkpoints(convert, corpus, tmp_path):
    model, processor = convert(corpus=corpus)
    inputs = processor([["ab", "xy"]], [["2003", "2015"]], return_tensors="pt")
    output = model(**inputs, labels=inputs.input_ids)
    close(output.loss, torch.nn.functional.cross_entropy(output.logits[0, :-1], inputs.input_ids[0, 1:]))
    close(model(**inputs, labels=inputs.input_ids, return_dict=False)[:2], (output.loss, output.logits))
    close(model(**inputs, logits_to_keep=torch.tensor([1, 4])).logits, output.logits[:, [1, 4]])
    generated = model.generate(**inputs, max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
    close(generated.logits[0], output.logits[:, -1])
    model.save_pretrained(tmp_path)
    close(AutoModelForCausalLM.from_pretrained(tmp_path)(**inputs).logits, output.logits)
    model.time_channel.lexicon.log_ratios.zero_()
    assert gap(model(**inputs).logits, output.logits) > 0.05


def test_a_label_head_has_a_lexicon_of_its_labels(convert, corpus, tmp_path):
    model, processor = convert(corpus=corpus)
    labeller = TimestampForEventLabels.from_language_model(model, ["a", "b"])
    assert len(model.time_channel.lexicon.tokens) == model.config.lexicon_size > 2
    labeller.time_channel.lexicon.weight.data[1, 1:] = 1
    labeller.save_pretrained(tmp_path)
    inputs = processor(["ab", "ab"], ["1990", "2030"], return_tensors="pt")
    close(type(labeller).from_pretrained(tmp_path)(**inputs).logits[:, -1], torch.tensor([[0, -5.5], [0, 5.5]]))


def test_the_experts_balancing_loss_is_kept(convert, corpus):
    model, processor = convert(corpus=corpus, family="mixtral")
    inputs = processor("abc", "2003", return_tensors="pt")
    plain, routed = (model(**inputs, labels=inputs.input_ids, output_router_logits=flag) for flag in (False, True))
    close(routed.loss - plain.loss, model.config.text_config.router_aux_loss_coef * routed.aux_loss, 1e-6)


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_a_start_token_opens_a_text_that_has_no_bos(convert, tmp_path, family):
    _, processor = convert(family=family, start_token=True)
    processor.save_pretrained(tmp_path)
    ids = type(processor).from_pretrained(tmp_path)("ab", "2003").input_ids[0]
    assert processor.decode(ids) == {"llama": "<s>ab", "gpt_neox": "</s>ab"}[family]


@pytest.mark.parametrize(("width", "layers", "limit"), [(576, 30, 0.01 * 134_515_008), (2048, 22, 0.002 * 1e9)])
def test_the_default_channel_is_small_beside_smollm2_and_a_billion(convert, width, layers, limit):
    config = convert("embedding")[0].config
    config.embedding_size = config.output_size = width
    config.shifted_layers = [""] * math.ceil(layers * SHIFTED_SHARE)
    config.lexicon_size = RunSettings.lexicon_size
    channel = TimeChannel(config)
    assert channel.lexicon.log_ratios.numel() < channel.num_values() < limit

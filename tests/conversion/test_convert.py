import json

import pandas as pd
import pytest
import torch
from helpers import FAMILIES, MODES, RANGE, close, gap, posts, save_backbone, us
from transformers import AutoModelForCausalLM

from hf_timestamp import TimestampForCausalLM, add_timestamps, load_corpus
from hf_timestamp.conversion import corpus_statistics
from hf_timestamp.modeling import hooks

ROPE_FAMILIES = [family for family in FAMILIES if family not in ("gpt2", "bloom", "falcon")]
TIMELINE = {"text": [["one two", "three", "four"]], "timestamps": [["2001-02-03", None, "2015"]], "sources": "ann"}


@pytest.mark.parametrize(
    ("family", "mode"),
    [("llama", mode) for mode in MODES if mode != "fixed_rotation"]
    + [(family, "both" if family in ROPE_FAMILIES else "embedding") for family in list(FAMILIES)[1:]],
)
def test_conversion_changes_nothing(backbone, family, mode):
    model, processor = add_timestamps(backbone(family), mode, time_range=RANGE, sources=["ann"])
    inputs = processor(**TIMELINE, return_tensors="pt")
    stock = AutoModelForCausalLM.from_pretrained(backbone(family))
    close(model(**inputs).logits, stock(inputs["input_ids"]).logits, 1e-5)


@pytest.mark.parametrize("family", ROPE_FAMILIES)
def test_lambda_two_equals_doubled_frequencies(backbone, family):
    model, processor = add_timestamps(backbone(family), "rotation", time_range=RANGE)
    inputs = processor("a longer line of text", "2005", return_tensors="pt")
    before = model(**inputs).logits
    model.time_channel.angles.lambda_minus_one.data.fill_(1)
    stock = AutoModelForCausalLM.from_pretrained(backbone(family))
    for name, buffer in stock.named_buffers():
        if name.endswith("inv_freq"):
            buffer *= 2
    close(model(**inputs).logits, stock(inputs["input_ids"]).logits)
    assert gap(model(**inputs).logits, before) > 1e-3


def test_rope_scaling_is_kept(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 10_000.0}
    save_backbone("llama", tmp_path, rope_parameters=rope)
    model, processor = add_timestamps(tmp_path, "rotation", time_range=RANGE)
    inputs = processor("some text", "2005", return_tensors="pt")
    close(model(**inputs).logits, AutoModelForCausalLM.from_pretrained(tmp_path)(inputs["input_ids"]).logits, 1e-5)


def test_fixed_rotation_is_a_shift_of_position(backbone):
    model, processor = add_timestamps(backbone(), "fixed_rotation", time_range=RANGE)
    inputs = processor([["abc", "de"]], [["2000-04-10", "2001-02-04"]], return_tensors="pt")  # days 100 and 400
    positions = torch.arange(7)[None] + torch.tensor([0, 1, 1, 1, 4, 4, 4])
    stock = AutoModelForCausalLM.from_pretrained(backbone())
    close(model(**inputs).logits, stock(inputs["input_ids"], inputs["attention_mask"], positions).logits)


@pytest.mark.parametrize("mode", ["fixed_rotation", "rotation", "both"])
@pytest.mark.parametrize("family", ["gpt2", "falcon"])
def test_rotation_is_refused_where_it_cannot_work(backbone, family, mode):
    with pytest.raises(ValueError, match=f'{family}.*mode="embedding"'):
        add_timestamps(backbone(family), mode, time_range=RANGE)


def test_a_backbone_that_ignores_the_angles_is_refused(backbone, monkeypatch):
    monkeypatch.setattr(hooks, "rotate_rope", lambda rope, offset, layout: rope)
    with pytest.raises(ValueError, match="time would have no effect"):
        add_timestamps(backbone(), "both", time_range=RANGE)


def test_a_backbone_that_would_decode_wrongly_is_refused(backbone, monkeypatch):
    monkeypatch.setattr("hf_timestamp.modeling.modeling_timestamp.cached_length", lambda cache: 0)
    with pytest.raises(ValueError, match="cached generation"):
        add_timestamps(backbone(), "embedding", time_range=RANGE)


def test_range_and_sources_come_from_the_corpus(backbone):
    frame = posts()
    frame.loc[0, "author"] = "rare"
    model, processor = add_timestamps(backbone(), corpus=load_corpus(frame, source="author"))
    assert model.config.origin_us == us(frame.created_at.min())
    assert model.config.origin_us + model.config.range_us == us(frame.created_at.max())
    assert processor.sources == ["ann", "bo", "cy"]
    assert processor.source_ids(["rare", "never seen", None, "bo"]).tolist() == [0, 0, 0, 2]


@pytest.mark.parametrize(
    ("step", "count", "days"),
    [("7h", 4000, [1, 7, 365]), ("7h", 200, [1, 7]), ("1D", 1000, [7, 365]), ("7D", 200, [365]), ("1s", 100, [])]
    + [("367D", 200, [])],  # one a year, on any weekday
)
def test_default_cycles_are_those_that_the_corpus_resolves(backbone, step, count, days):
    corpus = load_corpus(pd.DataFrame({"text": "a", "time": pd.date_range("2020", periods=count, freq=step)}))
    assert [int(s // 86_400) for s in add_timestamps(backbone(), corpus=corpus)[0].config.cycles_seconds] == days


def test_drift_is_too_slow_to_stand_in_for_a_cycle(backbone):
    def turns(**options):
        return add_timestamps(backbone(), time_range=("2000", "2010"), **options)[0].config.drift_turns

    assert (turns(), turns(cycles=["day"]), turns(drift_turns=9)) == pytest.approx((2.5, 40, 9), rel=0.01)


def test_a_single_distinct_time_is_refused(backbone):
    corpus = load_corpus(pd.DataFrame({"text": ["a", "b", "c"], "time": ["2020-01-01", "2020-01-01", None]}))
    with pytest.raises(ValueError, match="single distinct time, 2020-01-01"):
        add_timestamps(backbone(), corpus=corpus)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "rope"}, "choose one of ordinal"),
        ({"time_range": None}, "time_range"),
        ({"time_range": ("2020", "2000")}, "first time and then the last"),
        ({"cycles": ["fortnight"]}, "fortnight"),
        ({"sources": "ann"}, "list of names"),
        ({"sources": range(corpus_statistics.MAX_SOURCES + 1)}, "limit is 1,000,000"),
    ],
)
def test_bad_options_are_refused_before_any_download(options, message):
    with pytest.raises(ValueError, match=message):
        add_timestamps("/no/such/model", **{"time_range": RANGE} | options)


def test_a_converted_model_is_not_converted_again(convert, tmp_path):
    convert()[0].save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="already has a time channel"):
        add_timestamps(tmp_path, time_range=RANGE)


def test_the_backbones_generation_settings_are_kept(tmp_path):
    save_backbone("llama", tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [5, 6]}))
    add_timestamps(tmp_path, time_range=RANGE)[0].save_pretrained(tmp_path / "new")
    assert TimestampForCausalLM.from_pretrained(tmp_path / "new").generation_config.eos_token_id == [5, 6]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mode"),
    [(n, m) for n in ("EleutherAI/pythia-14m", "HuggingFaceTB/SmolLM2-135M") for m in MODES if m != "fixed_rotation"]
    + [("distilbert/distilgpt2", "embedding")],
)
def test_pretrained_models_are_unchanged(name, mode):
    model, processor = add_timestamps(name, mode, time_range=RANGE, sources=["ann"])
    inputs = processor(**TIMELINE, return_tensors="pt")
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    close(model(**inputs).logits, stock(inputs["input_ids"]).logits, 1e-5)
    assert processor.can_pack

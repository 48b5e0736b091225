"""Continued training on other dates and sources."""

import pandas as pd
import pytest
from helpers import MODES, arguments, close, gap, logits, posts, shake, trainer_for, us
from transformers import AutoModelForCausalLM, AutoProcessor

from hf_timestamp import extend_timestamps, load_corpus


def moved(years):
    frame = posts()
    return load_corpus(
        frame.assign(created_at=frame.created_at + pd.DateOffset(years=years), author="dee"), source="author"
    )


@pytest.mark.parametrize("sources", [["ann", "bo"], []])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.filterwarnings("ignore:This model was converted without sources")
def test_growing_changes_no_prediction(convert, tmp_path, mode, sources):
    model, processor = convert(mode, corpus=load_corpus(posts()), sources=sources)
    cases = [("2003", "ann"), ("2019", None), (None, "bo"), ("2030", "dee"), ("1990", "ann")]
    before = [logits(model, processor, *case) for case in cases]
    for years in (15, -15):
        extend_timestamps(model, processor, moved(years))
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path), AutoProcessor.from_pretrained(tmp_path)
    for pair in ((model, processor), loaded):
        close([logits(*pair, *case) for case in cases], before)
        assert pair[1].sources == [*sources, "dee"]


@pytest.mark.parametrize("mode", ["embedding", "rotation"])
def test_new_dates_and_sources_become_distinct_through_their_own_weights(convert, tmp_path, mode):
    model, processor = convert(mode, cycles=[], lexicon_size=0)
    corpus = moved(15)
    extend_timestamps(model, processor, corpus)
    assert us("2034") < model.config.time_range_us[1] < us("2035")
    close(logits(model, processor, "2025"), logits(model, processor, "2030"))
    trainer_for(model, processor, corpus, arguments(tmp_path), angle_learning_rate=3e-3).train()
    assert gap(logits(model.eval(), processor, "2025"), logits(model, processor, "2030")) > 1e-2
    assert gap(logits(model, processor, "2025", "dee"), logits(model, processor, "2025")) > 1e-4
    old = [logits(model, processor, time) for time in ("2019", None)]
    shake(model.time_channel.added_shift or model.time_channel.added_angles)
    close([logits(model, processor, time) for time in ("2019", None)], old, 0)

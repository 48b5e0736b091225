import json

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import close

from hf_timestamp import load_corpus, source_receipt
from hf_timestamp.cli.main import main
from hf_timestamp.training import evaluation

EVENTS = pd.DataFrame({"text": ["abc", "de", "f"], "time": ["2001", "2002", "2003"], "who": ["ann", "bo", "ann"]})


def timeline(events=EVENTS):
    return load_corpus(events, source="who")


def inputs_of(processor, events, time="2004"):
    rows = [*events.text, "q xy"], [*events.time, time], [*events.who, None]
    return processor(*([row] for row in rows), return_tensors="pt")


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "gemma3_text", "mixtral", "bloom", "gpt2"])
def test_the_shares_are_those_of_the_full_attention_matrices(convert, family):
    model, processor = convert("embedding", family)
    receipt = source_receipt(model, processor, timeline(), "q", "2004", "xy", other_times=["2015"])
    model.set_attn_implementation("eager")
    for time, found in (("2004", receipt.sources.attention), ("2015", receipt.by_date.iloc[0])):
        inputs = inputs_of(processor, EVENTS, time)
        weights = torch.stack(model(**inputs, output_attentions=True).attentions)[:, 0, :, -4:-1].mean((0, 1, 2))
        weights[0] = 0
        text = inputs["input_ids"][0] > 2
        sums = torch.stack([weights[text & (inputs["source_ids"][0] == number)].sum() for number in (1, 2)])
        close(torch.tensor(found[["ann", "bo"]].to_numpy()).float(), sums / sums.sum(), 1e-5)
    assert abs(receipt.by_date.ann.item() - receipt.sources.attention.ann) > 1e-4
    close(source_receipt(model, processor, timeline(), "q", "2004", "xy").sources.values, receipt.sources.values)


@pytest.mark.parametrize("options", [{}, {"generator": "decay"}, {"unordered": True}])
def test_leaving_out_is_a_call_without_those_events(convert, options):
    model, processor = convert(**options)

    def answer(events):
        inputs = inputs_of(processor, events)
        return (
            model(**inputs).logits[0, -4:-1].log_softmax(-1).gather(1, inputs["input_ids"][0, -3:, None]).sum().item()
        )

    receipt = source_receipt(model, processor, timeline(), "q", "2004", "xy")
    assert receipt.log_likelihood == pytest.approx(answer(EVENTS), abs=1e-4)
    for name, row in receipt.sources.iterrows():
        assert row.left_out == pytest.approx(answer(EVENTS[EVENTS.who != name]) - answer(EVENTS), abs=1e-4)
    assert receipt.sources.loc["ann", ["events", "tokens"]].tolist() == [2, 4]


def test_a_generators_decay_shows_in_the_shares(convert):
    model, processor = convert("ordinal", generator="decay", time_scales=["day", "week"])
    events = pd.DataFrame({"text": "abc", "time": ["2001-01-01", "2003-12-31 23:00"], "who": ["ann", "bo"]})
    assert source_receipt(model, processor, timeline(events), "q", "2004").sources.attention["bo"] > 0.99


def test_no_attention_matrix_is_built(convert, monkeypatch):
    model, processor = convert()
    monkeypatch.setattr(evaluation, "BATCH_TOKENS", 1)
    with torch.profiler.profile(record_shapes=True) as profile:
        source_receipt(model, processor, timeline(EVENTS.assign(text="x" * 70)), "q", "2004")
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    assert [215, 16] in [shape[-2:] for shape in shapes] and [215, 215] not in [shape[-2:] for shape in shapes]


def test_later_events_are_not_read_and_the_latest_are_kept(convert, caplog):
    model, processor = convert()
    receipt = source_receipt(model, processor, timeline(), "q", "2002", context_length=7)
    assert list(receipt.sources.index) == ["bo"]
    assert "without 1 after the query and 1 too old to fit" in caplog.text
    assert source_receipt(model, processor, timeline(), "q", "2001", context_length=6).sources.tokens.item() == 2
    assert "only its last 2 fit" in caplog.text
    with pytest.raises(ValueError, match="every event is later"):
        source_receipt(model, processor, timeline(), "q", "2000")
    with pytest.raises(ValueError, match="--source-column"):
        source_receipt(model, processor, load_corpus(EVENTS[["text", "time"]]), "q", "2004")


def test_the_command_prints_a_table_json_and_a_plot(convert, tmp_path, capsys):
    for part in convert():
        part.save_pretrained(tmp_path / "model")
    EVENTS.assign(who=["ann", "_$\\bo$", None]).to_csv(tmp_path / "events.csv")
    flags = f"trust {tmp_path}/model --data {tmp_path}/events.csv --source-column who --query q --time 2004".split()
    main([*flags, "--plot", str(tmp_path / "receipt.svg")])
    assert "by the query's date" in capsys.readouterr().out
    assert (tmp_path / "receipt.svg").read_text().count("_$\\bo$") == 3
    main([*flags, "--json", "--dates", "2005", "2006"])
    found = json.loads(capsys.readouterr().out)
    assert {row["source"] for row in found["sources"]} == {"ann", "_$\\bo$", "(no source)"}
    assert np.allclose(pd.DataFrame(found["by_date"]).sum(axis=1), [1, 1])

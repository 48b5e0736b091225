"""From a labelled table to a labelled file."""

import csv
import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import add_timestamps_with_weights, close, gap, posts, refusal, save_encoder
from sklearn.metrics import f1_score
from transformers import AutoModelForSequenceClassification, AutoProcessor

from hf_timestamp import evaluate, load_corpus
from hf_timestamp.cli.main import main
from hf_timestamp.training.metrics import accuracy, class_estimate, macro_f1

CLASSES = ["=old", "middle <b>", "new"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has two encoders, `news.csv` of identical texts, and the `model` that default flags train on that."""
    folder = tmp_path_factory.mktemp("classes")
    for family in ("bert", "modernbert"):
        save_encoder(family, folder / family)
    times = pd.date_range("2010", "2019", periods=300)
    table = pd.DataFrame({"headline": "The same", "day": times, "topic": np.repeat(CLASSES, 100)})
    table.assign(tall=times.year > 2014, odd=np.arange(300) % 2).to_csv(folder / "news.csv", index=False)
    train(folder, "bert", "model", "--label-column topic")
    return folder


def command(folder, model, output, flags):
    place = ["--model", folder / model, "--data", folder / "news.csv", "--output-dir", folder / output]
    return [*map(str, place), *f"--text-column headline --logging-strategy no --disable-tqdm true {flags}".split()]


def train(folder, model, output, flags):
    main(["train", *command(folder, model, output, flags)])
    return json.loads((folder / output / "results.json").read_text())


def predict(model, data, output, *flags):
    main(["predict", str(model), "--data", str(data), "--output", str(output), *flags])


def test_a_class_that_depends_only_on_the_date_is_learned(folder, capsys):
    scores = json.loads((folder / "model/results.json").read_text())["heldout"]
    assert scores["accuracy"] > 0.9 > 0.7 > scores["accuracy_shuffled_dates"] and scores["macro_f1"] > 0.9
    assert scores["events"] >= 10 and scores["calibration_error"] < 0.3
    card = (folder / "model/README.md").read_text()
    assert "Macro F1" in card and "middle &#60;b" in card
    main(["evaluate", str(folder / "model"), "--data", str(folder / "news.csv")])
    assert f"{scores['calibration_error']:.4f}" in capsys.readouterr().out


def test_predict_keeps_every_row_and_cell_and_runs_no_formula(folder, tmp_path, capsys):
    rows = [
        ["", "headline", "day", "label", "@x"],
        ["007", "=1+1", "2011-01-01", "NA", "-3.5"],
        ["1", "two\nlines", "2018-01-01", "", "-x"],
        ["Total", "", "", "", ""],
    ]
    with (tmp_path / "new.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    arguments = folder / "model", tmp_path / "new.csv", tmp_path / "out.csv"
    predict(*arguments)
    with (tmp_path / "out.csv").open(newline="") as file:
        header, *written = csv.reader(file)
    assert header == [*rows[0][:-1], "'@x", "predicted_label", "predicted_probability"]
    assert written[0][:-1] == ["007", "'=1+1", "2011-01-01", "NA", "-3.5", "'=old"]
    assert written[1][:-1] == [*rows[2][:-1], "'-x", "new"] and written[2][:5] == rows[3]
    assert "--overwrite" in refusal(capsys, "predict", arguments[0], "--data", arguments[1], "--output", arguments[2])


@pytest.mark.parametrize("source", ["jsonl", "parquet"])
@pytest.mark.parametrize("target", ["jsonl", "json", "parquet"])
def test_predict_gives_the_loaded_models_own_answers(folder, tmp_path, monkeypatch, source, target):
    monkeypatch.setattr("hf_timestamp.data.tables.BATCH_ROWS", 2)
    table = pd.DataFrame({"headline": ["a", "bbbbbb", "cc"], "day": ["2011-01-01", "2014-05-06", None]})
    table["more"] = [{"ids": [1]}, {"ids": [2, 3]}, {"ids": []}]
    data, output = tmp_path / f"in.{source}", tmp_path / f"out.{target}"
    table.to_parquet(data) if source == "parquet" else table.to_json(data, orient="records", lines=True)
    predict(folder / "model", data, output)
    found = pd.read_parquet(output) if target == "parquet" else pd.read_json(output, lines=target == "jsonl")
    model = AutoModelForSequenceClassification.from_pretrained(folder / "model")
    inputs = AutoProcessor.from_pretrained(folder / "model")(table.headline, table.day, return_tensors="pt")
    best = model(**inputs).logits.softmax(-1).max(-1)
    assert list(found) == [*table, "label", "probability"] and list(found.more[1]["ids"]) == [2, 3]
    assert list(found.label) == [CLASSES[number] for number in best.indices]
    close(torch.tensor(found.probability).float(), best.values, 2e-4)


@pytest.mark.parametrize(
    ("model", "flags"),
    [("bert", "--lora"), ("modernbert", "--lora --write-date"), ("llama", "--lora"), ("gpt2", "--freeze-backbone")],
)
def test_each_kind_of_classifier_loads_again_as_it_was_scored(folder, backbone, capsys, model, flags):
    output = f"{model} {flags}"
    name = model if "bert" in model else backbone(model)
    scores = train(folder, name, output, f"--label-column topic --max-steps 3 {flags}")["heldout"]
    capsys.readouterr()
    main(["evaluate", str(folder / output), "--data", str(folder / "news.csv"), "--json"])
    assert json.loads(capsys.readouterr().out)["heldout"] == pytest.approx(scores, abs=1e-4)


@pytest.mark.parametrize("flags", ["", "--lora"])
def test_yes_or_no_labels_are_trained_and_predicted(folder, backbone, tmp_path, flags):
    output = f"labels{flags}"
    scores = train(folder, backbone(), output, f"--label-columns tall odd --max-steps 30 --sampling single {flags}")
    assert scores["heldout"]["loss"] < scores["heldout"]["loss_shuffled_dates"]
    predict(folder / output, folder / "news.csv", tmp_path / "out.csv")
    found = pd.read_csv(tmp_path / "out.csv")
    assert ((found.tall_probability > 0.5) == found.tall).mean() > 0.8
    assert train(folder, output, f"{output} again", "--max-steps 2")["further"]["is_unseen"]


def test_an_encoder_trains_as_a_masked_lm_and_then_as_a_classifier(folder, capsys):
    scores = train(folder, "modernbert", "masked", "--max-steps 4 --context-length 32")["heldout"]
    assert scores["loss"] != scores["loss_shuffled_dates"] and scores["tokens"] < 0.4 * 15 * len("The same")
    further = train(folder, "masked", "masked again", "--max-steps 4 --context-length 32 --learning-rate 1e-2")
    assert further["further"]["loss"] < further["further"]["loss_before"]
    assert train(folder, "masked", "masked classes", "--label-column topic --max-steps 40")["heldout"]["accuracy"] > 0.7
    assert "text-classification" in refusal(capsys, "predict", folder / "masked", "--data", "a", "--output", "b.csv")


@pytest.mark.filterwarnings("error:.*outside the range")
def test_scoring_the_future_does_not_use_up_the_warning_of_a_time_outside_the_range(folder):
    model = AutoModelForSequenceClassification.from_pretrained(folder / "model")
    processor = AutoProcessor.from_pretrained(folder / "model")
    future = pd.DataFrame({"text": "The same", "time": ["2030", "2031"], "topic": CLASSES[:2]})
    assert evaluate(model, processor, load_corpus(future, label="topic"))["events"] == 2
    with pytest.warns(UserWarning, match="outside the range"):
        model(**processor("The same", "2030", return_tensors="pt"))


def test_further_training_keeps_the_classes(folder, capsys):
    assert train(folder, "model", "further", "--max-steps 2")["heldout"]["accuracy"] > 0.9
    assert "no class 'False'" in refusal(capsys, "train", *command(folder, "model", "no", "--label-column tall"))


def test_a_comparison_says_that_time_helped(folder, capsys):
    flags = "--label-column topic --prefix-formats %Y --seeds 0 1 2 --max-steps 40 --heldout-fraction 0.2"
    main(["compare", *command(folder, "bert", "comparison", flags)])
    assert re.search("default, on held-out events: yes.*against shuffled dates", capsys.readouterr().out)
    assert "Did time help?" in (folder / "comparison/report.html").read_text()


def test_rows_without_a_class_are_left_out_and_one_class_is_refused(folder, capsys, caplog):
    table = pd.DataFrame({"text": "a", "time": ["2001", "2002", "2003"], "kind": [1.0, None, 2.0]})
    assert list(load_corpus(table, label="kind")["label"]) == ["1", "2"] and "1 of 3 rows have no label" in caplog.text
    assert "two classes" in refusal(capsys, "train", *command(folder, "bert", "no", "--label-column headline"))


@pytest.mark.parametrize("side", ["left", "right"])
def test_class_rates_read_the_last_tokens_time_and_enter_the_loss(backbone, side):
    corpus = load_corpus(posts())
    model, processor = add_timestamps_with_weights(backbone(), "embedding", corpus=corpus, task="text-classification")
    inputs = processor([["a", "b"], "longer text"], [["2001", "2019"], "2005"], padding_side=side, return_tensors="pt")
    labels = torch.tensor([0, 1])
    output = model(**inputs, labels=labels)
    close(output.loss, torch.nn.functional.cross_entropy(output.logits, labels))

    def rates(inputs):
        weight = model.time_channel.class_lexicon.weight
        kept, with_rates = weight.data, model(**inputs).logits
        weight.data = 0 * kept
        without, weight.data = model(**inputs).logits, kept
        return with_rates - without

    close(rates(inputs), rates(processor(["x", "x"], ["2019", "2005"], return_tensors="pt")))
    assert gap(*rates(inputs)) > 0.05


def test_the_metrics_and_their_intervals():
    truth, first, second = np.random.default_rng(0).integers(5, size=(3, 400))
    assert macro_f1(truth % 4, first) == pytest.approx(f1_score(truth % 4, first, average="macro"))
    low, high = class_estimate(accuracy, truth, np.stack([first, first]))["interval"]
    assert (high - low) / 2 == pytest.approx(1.96 * (0.2 * 0.8 / 400) ** 0.5, rel=0.15)
    assert class_estimate(accuracy, truth, np.stack([truth, first]))["interval"] == [0, 1]
    lead = class_estimate(accuracy, truth, np.stack([truth, truth]), rival=np.stack([first, second]))
    assert lead["interval"][0] > 0.4 and lead["value"] == pytest.approx(0.8, abs=0.05)

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import byte_tokenizer, close, gap, launch_two, posts, shake
from transformers import AutoModelForTokenClassification, AutoProcessor

from hf_timestamp import (
    TimelineDataset,
    TimestampCollator,
    TimestampForEventLabels,
    TimestampProcessor,
    evaluate,
    load_corpus,
    split_corpus,
)
from hf_timestamp.cli.main import main
from hf_timestamp.conversion import corpus_statistics
from hf_timestamp.settings import RunSettings
from hf_timestamp.training import comparison
from hf_timestamp.training.checkpoints import load_checkpoint
from hf_timestamp.training.metrics import calibration_error, label_metrics, paired_difference

HOSTILE = "<script>$x</script>"


@pytest.fixture(scope="module")
def flags(backbone, tmp_path_factory):
    path, frame = tmp_path_factory.mktemp("labelled") / "posts.csv", posts(400)
    frame.assign(**{"middle": frame.created_at.dt.year.between(2005, 2014), HOSTILE: frame.author == "bo"}).to_csv(
        path, index=False
    )

    def build(folder, words):
        shared = (
            "--text-column body --context-length 32 --max-steps 4 --logging-steps 2 --use-cpu --source-column author"
        )
        return [
            "--model",
            backbone("gpt_neox"),
            "--data",
            str(path),
            "--output-dir",
            str(folder),
            *f"{shared} {words}".split(),
        ]

    return build


def results(folder):
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("sampling", ["consecutive", "random"])
@pytest.mark.parametrize("bos", [False, True])
def test_the_prefix_arm_is_scored_on_the_same_tokens(bos, sampling):
    frame, processor = posts(60), TimestampProcessor(byte_tokenizer(bos))
    frame.loc[5, "body"] *= 20
    frame.loc[[0, 9], "body"], frame.loc[20, "created_at"] = "", None
    corpus, collate = load_corpus(frame), TimestampCollator(processor)
    plain = TimelineDataset(corpus, processor, 32, sampling)
    prefixed = TimelineDataset(corpus, TimestampProcessor(byte_tokenizer(bos), write_date="%Y"), 32, sampling)
    for pair in zip(plain, prefixed, strict=True):
        ours, theirs = (collate([example])["labels"] for example in pair)
        assert ours[ours != -100].tolist() == theirs[theirs != -100].tolist()
    assert re.search(r"</s>20\d\d\n", "".join(processor.decode(example["input_ids"]) for example in prefixed))


def test_shuffling_changes_only_the_dates():
    contexts = TimelineDataset(load_corpus(posts()), TimestampProcessor(byte_tokenizer(False)), 32, "log_uniform", 0)
    pairs = list(zip(contexts, contexts.shuffled(0), strict=True))
    assert all((true["input_ids"] == shuffled["input_ids"]).all() for true, shuffled in pairs)
    assert np.mean([true["timestamps"][0] == shuffled["timestamps"][0] for true, shuffled in pairs]) < 0.1


def test_a_comparison_reports_every_arm_and_control(flags, tmp_path, capsys):
    main(["compare", *flags(tmp_path, "--seeds 0 1 --shuffled embedding text_prefix --triplet --prefix-formats %Y %b")])
    found, output = results(tmp_path), capsys.readouterr().out
    arms = found["arms"]
    assert len(arms) == 12 and all(len(arm["heldout_loss"]) == len(arm["future_loss"]) == 2 for arm in arms.values())
    assert len({tuple(arm["text_tokens"]) for arm in arms.values()}) == 1
    assert arms["content_source"]["heldout_loss"] == arms["ordinal"]["heldout_loss"] != arms["content"]["heldout_loss"]
    assert arms["embedding"]["heldout_loss"] != arms["embedding_shuffled"]["heldout_loss"]
    trials = found["prefix_validation_loss"]
    assert (
        arms["text_prefix"]["date_format"] == arms["text_prefix_shuffled"]["date_format"] == min(trials, key=trials.get)
    )
    for row in found["differences"]:
        ours, theirs = (np.mean(arms[row[side]][f"{row['split']}_loss"]) for side in ("arm", "against"))
        assert row["difference"] == pytest.approx(ours - theirs)
    assert "no clear difference" in output and list(arms["rotation"]["lambda"][0]) == ["1", "2", "4"]
    page = (tmp_path / "report.html").read_text()
    assert page.count('src="data:image/svg+xml') == page.count("src=") == 3 and "href" not in page


def test_the_default_arm_is_what_train_does_and_texts_are_also_scored_alone(flags, tmp_path, monkeypatch):
    searches, find_periods = [], corpus_statistics.find_periods
    monkeypatch.setattr(corpus_statistics, "find_periods", lambda *args: searches.append(1) or find_periods(*args))
    corpus_statistics._periods_by_digest.clear()
    words = "--arms ordinal default default_with_date --seeds 0 --prefix-formats %Y --mode both --keep-models"
    main(["compare", *flags(tmp_path, f"{words} --learning-rate 1e-2")])
    found = results(tmp_path)
    default, dated = found["arms"]["default"], found["arms"]["default_with_date"]
    assert (default["mode"], default["date_format"], dated["date_format"]) == (RunSettings.mode, None, "%Y")
    assert len(searches) == 1

    model, processor = load_checkpoint(tmp_path / "comparison_runs" / dated["model"][0])
    future = split_corpus(load_corpus(posts(400), source="author"))["future"]
    alone, together = (evaluate(model, processor, future, 32, sampling) for sampling in ("single", "consecutive"))
    assert dated["future_alone_loss"] == pytest.approx([alone["loss"]], abs=1e-5)
    assert dated["future_loss"] == pytest.approx([together["loss"]], abs=1e-5)
    assert abs(alone["loss"] - together["loss"]) > 1e-3
    row = next(row for row in found["differences"] if row["split"] == "future_alone")
    assert row["difference_per_text"] == pytest.approx(row["difference"] * alone["tokens"] / len(future))


def test_finished_runs_are_kept_and_stale_ones_are_not_used(flags, tmp_path, monkeypatch):
    trained, run_arm = [], comparison.run_arm
    monkeypatch.setattr(comparison, "run_arm", lambda *args: trained.append(args[1].mode) or run_arm(*args))
    main(["compare", *flags(tmp_path, "--arms ordinal --seed 3")])
    first = results(tmp_path)["arms"]["ordinal"]
    main(["compare", *flags(tmp_path, "--arms ordinal embedding --seeds 3")])
    assert trained == ["ordinal", "embedding"] and results(tmp_path)["arms"]["ordinal"] == first
    for change in ("--learning-rate 1e-3", "--time-dropout 0.3", "--validate", "--timezone Asia/Tokyo"):
        main(["compare", *flags(tmp_path, f"--arms ordinal --seed 3 {change}")])
    assert len(trained) == 6


def test_a_folder_with_other_content_is_refused(flags, tmp_path, capsys):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(SystemExit):
        main(["compare", *flags(tmp_path, "")])
    assert "holds no comparison" in capsys.readouterr().err and (tmp_path / "results.json").read_text() == "mine"


def test_two_processes_give_the_same_comparison(flags, tmp_path):
    words = "--arms both text_prefix --seed 0 --prefix-formats %Y --learning-rate 1e-3"
    main(["compare", *flags(tmp_path / "one", words)])
    launch_two("compare", flags(tmp_path / "two", f"{words} --per-device-train-batch-size 4"))
    for name, arm in results(tmp_path / "one")["arms"].items():
        assert results(tmp_path / "two")["arms"][name]["future_loss"] == pytest.approx(arm["future_loss"], abs=1e-3)


def test_labels_that_depend_on_time_need_time(flags, tmp_path):
    words = f"--arms ordinal embedding --seed 0 --max-steps 120 --keep-models --label-columns middle {HOSTILE}"
    main(["compare", *flags(tmp_path, f"{words} --learning-rate 3e-3 --heldout-fraction 0.2 --logging-steps 500")])
    ordinal, embedding = results(tmp_path)["arms"].values()
    assert embedding["heldout_alone_auc"]["middle"][0] > 0.9 > ordinal["heldout_alone_auc"]["middle"][0] + 0.15
    assert ordinal["heldout_auc"]["middle"][0] > 0.85  # in a timeline, the earlier events' labels tell
    assert embedding["heldout_ne"]["middle"][0] < 0.7 and ordinal["heldout_auc"][HOSTILE][0] > 0.9
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    folder = tmp_path / "comparison_runs" / embedding["model"][0]
    model, processor = AutoModelForTokenClassification.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    early, middle = model(**processor(["abc"] * 2, ["2002", "2007"], return_tensors="pt")).logits[:, -1, 0]
    assert model.config.id2label[0] == "middle" and early < 0 < middle


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_the_label_head_saves_loads_and_packs(convert, tmp_path, family):
    language_model, processor = convert("both", family)
    model = TimestampForEventLabels.from_language_model(language_model, ["a", "b"])
    shake(model.label_head)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForTokenClassification.from_pretrained(tmp_path)
    frame = posts(8).assign(a=[1, 0, None, 1] * 2, b=["yes", "No"] * 4)
    frame.loc[3, "body"] *= 9
    examples = list(TimelineDataset(load_corpus(frame, labels=["a", "b"]), processor, 24, "single", dropout=0))
    batch = TimestampCollator(processor, max_length=64)(examples)
    labelled = [e["labels"][-1].tolist() for e in examples if (e["labels"] != -100).any()]
    assert labelled == [[1, 1], [0, 0], [-100, 1], [1, 0]] * 2
    alone = [model(**TimestampCollator(processor)([example]), num_items_in_batch=14).loss for example in examples]
    close(loaded(**batch).loss, sum(alone))
    assert gap(loaded(**batch | {"timestamps": batch["timestamps"] // 2}).logits, loaded(**batch).logits) > 1e-2
    with pytest.raises(ValueError, match="no `timestamps`"):
        loaded(torch.tensor([[5, 6]]))


def test_a_label_that_is_not_yes_or_no_is_refused():
    with pytest.raises(ValueError, match="row 2: the label 'a' is '2'"):
        load_corpus(posts(2).assign(a=[1, 2]), labels=["a"])


def test_metrics_of_known_predictions():
    outcome = np.tile([1.0, 0, 0, 0], 50)
    scores = pd.DataFrame({"label": 0, "confidence": 0.25, "outcome": outcome, "loss": -np.log(0.75 - 0.5 * outcome)})
    assert calibration_error(scores) == 0 and calibration_error(scores.assign(confidence=0.75)) == pytest.approx(0.5)
    found = label_metrics(scores, ["a", "absent"])
    assert found == {"a": pytest.approx({"ne": 1, "auc": 0.5}), "absent": {"ne": None, "auc": None}}


def test_intervals_cover_the_truth_when_seeds_and_timelines_both_vary():
    rng, counts, covered = np.random.default_rng(0), np.full(30, 10), []
    for _ in range(60):
        noise = rng.normal(0, 0.1, (3, 1)) + rng.normal(0, 0.3, (1, 30))
        covered.append(paired_difference(noise * counts, counts)["verdict"] == "no clear difference")
    assert np.mean(covered) >= 0.92
    assert paired_difference((noise - 2) * counts, counts)["verdict"] == "better"
    assert paired_difference((noise[:1] - 2) * counts, counts)["verdict"] == "no clear difference (too few seeds)"

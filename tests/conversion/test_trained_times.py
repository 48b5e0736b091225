"""What `train` learns from, and which scores may be called unseen."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import arguments, posts, refusal, shake, us
from transformers import AutoModelForCausalLM

from hf_timestamp import TimelineDataset, TimestampTrainer, add_timestamps, load_corpus, split_corpus, trained_spans
from hf_timestamp.cli.main import main
from hf_timestamp.data.splits import assign_splits, in_spans
from hf_timestamp.data.store import corpus_times
from hf_timestamp.training import evaluation, finetune
from hf_timestamp.training.checkpoints import load_checkpoint


@pytest.fixture
def seen(monkeypatch):
    """The times of the events that each run trained on, and of those that were scored."""
    found = {"trained": [], "scored": []}
    train, evaluate = TimestampTrainer.train, finetune.evaluate

    def spy_on_training(self, *args):
        found["trained"].append(set(self.train_dataset.times.tolist()))
        return train(self, *args)

    def spy_on_scoring(model, processor, corpus, *args):
        found["scored"].append(set(corpus_times(corpus).tolist()))
        return evaluate(model, processor, corpus, *args)

    monkeypatch.setattr(TimestampTrainer, "train", spy_on_training)
    for module in (finetune, evaluation):
        monkeypatch.setattr(module, "evaluate", spy_on_scoring)
    return found


def train(model, frame, folder, *more):
    frame.to_csv(data := f"{folder}.csv", index=False)
    main(["train", "--model", str(model), "--data", data, "--output-dir", str(folder), "--max-steps", "2", *more])


def with_newer(frame, rows):
    newer = frame[:rows].assign(created_at=pd.date_range("2020-02", periods=rows, freq="D"))
    return pd.concat([frame, newer], ignore_index=True)


def test_the_newest_posts_are_learned(backbone, tmp_path):
    frame = pd.DataFrame({"text": ["It is r"] * 1920 + ["It is g"] * 80, "time": pd.date_range("2015", periods=2000)})
    train(backbone(), frame, tmp_path / "run", *"--max-steps 250 --sampling single --learning-rate 1e-3".split())
    model, processor = load_checkpoint(tmp_path / "run")
    assert model.config.time_range_us[1] == us(frame.time.max())
    answers = model(**processor(["It is "] * 2, ["2017", frame.time.max()], return_tensors="pt")).logits[:, -1]
    assert processor.decode(answers.argmax(-1)) == "rg"


@pytest.mark.parametrize("more", [[], ["--lora"], ["--mode", "ordinal"]])
def test_a_model_trained_further_learns_new_events_and_scores_no_old_ones(backbone, tmp_path, seen, more):
    frame = with_newer(posts(2000), 80)
    train(backbone(), frame[:2000], tmp_path / "parent", *more)
    train(tmp_path / "parent", frame, tmp_path / "child", *more)
    (by_parent, by_child), scored = seen["trained"], seen["scored"][1]
    new = set(map(us, frame.created_at[2000:]))
    assert len(new & by_child) >= 74 and max(new) in by_child
    assert len(scored) > 50 and not scored & (by_parent | by_child)
    main(["evaluate", str(tmp_path / "child"), "--data", str(tmp_path / "child.csv")])
    assert seen["scored"][2:] == [scored]


def test_only_as_much_is_held_out_as_is_scored(backbone, tmp_path, seen, monkeypatch):
    monkeypatch.setattr(finetune, "SCORED_TOKENS", 80)
    frame = posts(4000).assign(body="12345678")
    train(backbone(), frame, tmp_path / "run")
    assert len(seen["trained"][0]) == 3960 and len(seen["scored"][0]) == 40
    assert json.loads((tmp_path / "run/results.json").read_text())["heldout"]["tokens"] == 40 * 9


def test_a_copied_checkpoint_knows_what_it_saw_of_a_corpus_that_has_grown(backbone, tmp_path, seen, capsys):
    frame = with_newer(posts(), 1)
    train(backbone(), frame[:-1], tmp_path / "run")
    shutil.copytree(tmp_path / "run", tmp_path / "copy", ignore=shutil.ignore_patterns("_*", "checkpoint-*"))
    frame.to_csv(tmp_path / "grown.csv", index=False)
    main(["evaluate", str(tmp_path / "copy"), "--data", str(tmp_path / "grown.csv")])
    heldout, *evaluated = seen["scored"]
    assert evaluated == [heldout, {us("2020-02")}]

    frame[[us(time) in seen["trained"][0] for time in frame.created_at]].to_csv(tmp_path / "trained.csv")
    data = ["--data", str(tmp_path / "trained.csv")]
    assert "--all" in refusal(capsys, "date", tmp_path / "copy", "--text", "abc", "--calibrate", *data)
    main(["evaluate", str(tmp_path / "copy"), *data, "--json"])
    assert list(json.loads(capsys.readouterr().out)) == ["all"]


def test_the_trainer_keeps_the_record_and_other_training_voids_it(backbone, tmp_path):
    splits = split_corpus(load_corpus(posts()))
    model, processor = add_timestamps(backbone(), corpus=splits["train"])
    assert trained_spans(model) == []
    sets = {"train_dataset": splits["train"], "eval_dataset": splits["heldout"]}
    sets = {name: TimelineDataset(part, processor, 32) for name, part in sets.items()}
    TimestampTrainer(
        model, arguments(tmp_path, save_strategy="steps", save_steps=2), processing_class=processor, **sets
    ).train()
    for each in (model, AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2")):
        inside = {name: in_spans(corpus_times(part), trained_spans(each)).mean() for name, part in splits.items()}
        assert inside == {"train": 1, "heldout": 0, "future": 0}
    shake(model.time_channel)
    assert trained_spans(model) == [list(model.config.time_range_us)]


def test_examples_from_the_processor_are_recorded_too(convert, tmp_path):
    model, processor = convert()
    examples = [processor("abc", year) for year in ("2003", "2031")]
    TimestampTrainer(model, arguments(tmp_path), train_dataset=examples, processing_class=processor).train()
    assert in_spans(np.array([us("2030"), us("2031")]), trained_spans(model)).tolist() == [False, True]


def test_a_time_with_most_of_the_events_is_not_held_out():
    times = np.repeat([us("2019"), us("2020"), us("2021")], [130, 600, 270])
    assert not assign_splits(times, 0.05, 0.05, 10).any()


@pytest.mark.parametrize("seed", range(30))
def test_the_held_out_share_is_never_far_above_the_one_asked_for(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 300, rng.integers(3, 80))
    share = np.mean(assign_splits(np.arange(len(counts)).repeat(counts), 0.05, 0, 10) == 1)
    assert share <= 0.075 and (share > 0 or len(counts) < 20)

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import byte_tokenizer, posts

from hf_timestamp import UNKNOWN_TIME, TimelineDataset, TimestampProcessor, load_corpus, split_corpus
from hf_timestamp.data.splits import assign_splits
from hf_timestamp.data.store import corpus_times


@pytest.fixture(scope="module")
def processor():
    return TimestampProcessor(byte_tokenizer(bos=True), ["ann", "bo", "cy"])


def texts(processor, contexts):
    return [processor.decode(example["input_ids"]).replace("</s>", "|").removeprefix("<s>") for example in contexts]


def test_streams_are_ordered_by_time_and_never_mixed(processor):
    rows = [("c", 2003, "x"), ("B", 2002, "y"), ("a", 2001, "x"), ("A", 2001, "y"), ("b", 2002, "x"), ("1", 2001, None)]
    frame = pd.DataFrame([*rows, ("2", 2002, None), ("?", None, "x")], columns=["text", "time", "user"])
    streams = TimelineDataset(load_corpus(frame, stream="user"), processor, 32)
    assert sorted(texts(processor, streams)) == ["1|", "2|", "?|", "A|B|", "a|b|c|"]
    assert texts(processor, TimelineDataset(load_corpus(frame), processor, 9)) == ["a|A|1|B|", "b|2|c|", "?|"]


def test_a_context_is_what_the_processor_makes_of_its_events(processor):
    frame = posts(3)
    (context,) = TimelineDataset(load_corpus(frame, source="author"), processor, 64, dropout=0)
    expected = processor([frame.body], [frame.created_at], [frame.author])
    assert {name: values[:-1].tolist() for name, values in context.items()} == {n: expected[n][0] for n in context}


@pytest.mark.parametrize("sampling", ["consecutive", "single"])
@pytest.mark.parametrize("length", [4, 7, 16, 50])
def test_long_documents_are_split_and_no_token_is_lost(processor, length, sampling):
    frame = posts(30)
    frame.loc[[0, 7, 29], "body"] *= 9
    contexts = TimelineDataset(load_corpus(frame), processor, length, sampling)
    assert "".join(texts(processor, contexts)) == "".join(text + "|" for text in frame.body)
    assert max(len(example["input_ids"]) for example in contexts) <= length


@pytest.fixture(scope="module")
def daily():
    times = pd.date_range("2000", periods=2000)
    return load_corpus(pd.DataFrame({"text": ["a", "b"] * 1000, "time": times, "user": [1, 2] * 1000}), stream="user")


def sampled_days(processor, corpus, sampling):
    contexts = TimelineDataset(corpus, processor, 21, sampling, dropout=0)
    assert all(set(text) in ({"a", "|"}, {"b", "|"}) and len(text) <= 20 for text in texts(processor, contexts))
    assert all((np.diff(example["timestamps"]) >= 0).all() for example in contexts)
    return [np.unique(example["timestamps"]) // (86_400 * 10**6) for example in contexts]


def test_random_contexts_hold_a_recent_event_and_scattered_earlier_ones(processor, daily):
    contexts = [days for days in sampled_days(processor, daily, "random") if len(days) > 1]
    assert all(days[-1] - days[-2] == 2 for days in contexts)
    assert np.median([np.ptp(days) for days in contexts]) > 500


def test_log_uniform_spans_cover_every_scale_evenly(processor, daily):
    contexts = sampled_days(processor, daily, "log_uniform")
    counts, _ = np.histogram([np.ptp(days) for days in contexts], np.geomspace(19, 2000, 5))
    assert counts.min() > len(contexts) / 7
    assert all(np.ptp(np.diff(days)) <= 4 for days in contexts)


def test_dropout_depends_on_seed_and_epoch_alone(processor):
    contexts = TimelineDataset(load_corpus(posts(1000), source="author"), processor, 32, "single", dropout=0.2)

    def hidden(dataset):
        return [example["timestamps"][0] == UNKNOWN_TIME for example in dataset]

    first = hidden(contexts)
    assert np.mean(first) == pytest.approx(0.2, abs=0.04)
    assert np.mean([example["source_ids"][0] == 0 for example in contexts]) == pytest.approx(0.2, abs=0.04)
    assert hidden(pickle.loads(pickle.dumps(contexts))) == first
    contexts.set_epoch(1)
    assert hidden(contexts) != first


def test_tokens_are_cached_for_each_tokenizer(processor, monkeypatch):
    corpus = load_corpus(posts(50))
    first = TimelineDataset(corpus, processor).tokens.cache_files
    assert TimelineDataset(corpus, TimestampProcessor(byte_tokenizer(bos=False))).tokens.cache_files != first
    monkeypatch.setattr(TimestampProcessor, "tokenize", None)
    assert TimelineDataset(load_corpus(posts(50)), processor, 64).tokens.cache_files == first


def test_reading_a_large_corpus_in_windows_changes_nothing(processor, monkeypatch):
    def prepared(corpus):
        contexts = TimelineDataset(split_corpus(corpus)["train"], processor, 32)
        return [{name: values.tolist() for name, values in example.items()} for example in contexts]

    corpus = load_corpus(posts(), source="author")
    expected = prepared(corpus)
    monkeypatch.setattr("hf_timestamp.data.store.WINDOW_ROWS", 50)
    assert prepared(corpus) == expected


@pytest.mark.parametrize("seed", range(30))
def test_splits_keep_equal_times_together_and_the_future_last(seed):
    rng = np.random.default_rng(seed)
    times = np.append(rng.zipf(1.3, rng.integers(2, 500)) % rng.integers(2, 300), [0, 1, UNKNOWN_TIME])
    split = assign_splits(times, 0.2, 0.2, 4)
    train, heldout, future = (set(times[(split == number) & (times != UNKNOWN_TIME)]) for number in range(3))
    assert not (train & heldout or train & future or heldout & future) and len(train) >= 2 and split[-1] == 0
    assert all(time > max(train) for time in future) and all(min(train) < time < max(train) for time in heldout)


def test_split_sizes_and_spans():
    corpus = load_corpus(posts(1000).sample(frac=1, random_state=0), source="author")
    splits = split_corpus(corpus, heldout=0.1, future=0.2, spans=5)
    assert {name: len(part) for name, part in splits.items()} == {"train": 700, "heldout": 100, "future": 200}
    assert np.diff(np.isin(np.sort(corpus_times(corpus)), corpus_times(splits["heldout"]))).sum() == 10
    assert sorted(str(row) for part in splits.values() for row in part) == sorted(map(str, corpus))
    with pytest.raises(ValueError, match="less than 1"):
        split_corpus(corpus, heldout=0.5, future=0.5)

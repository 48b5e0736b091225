"""Masked LMs, classifiers and the bare model."""

import copy

import pytest
import torch
from helpers import ENCODERS, RANGE, arguments, byte_tokenizer, close, gap, posts, save_encoder, shake
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification

from hf_timestamp import (
    TimelineDataset,
    TimestampCollator,
    TimestampForEventLabels,
    TimestampTrainer,
    add_timestamps,
    load_corpus,
)

AUTO = {"fill-mask": AutoModelForMaskedLM, "text-classification": AutoModelForSequenceClassification}
AUTO["feature-extraction"] = AutoModel
CALL = {"text": ["The state of it", "of"], "timestamps": ["2003", "2011"], "sources": "ann", "return_tensors": "pt"}


@pytest.mark.parametrize(
    ("family", "mode", "task"),
    [(*case, task) for case in ENCODERS for task in AUTO] + [("llama", "both", task) for task in list(AUTO)[1:]],
)
def test_each_head_keeps_its_backbone_reads_time_and_saves(backbone, tmp_path, family, mode, task):
    folder = backbone() if family == "llama" else tmp_path / "stock"
    tokenizer = byte_tokenizer(bos=True) if family == "llama" else save_encoder(family, folder)
    torch.manual_seed(0)
    stock = AUTO[task].from_pretrained(folder)
    torch.manual_seed(0)
    model, processor = add_timestamps(folder, mode, task=task, time_range=RANGE, sources=["ann"])
    one = processor("of", "2011", "ann", return_tensors="pt")
    assert one.input_ids[0].tolist() == tokenizer("of").input_ids
    close(model(**one)[0], stock(one.input_ids)[0])
    shake(model.time_channel)
    alone, batch = model(**one)[0][0], model(**processor(**CALL))[0]
    close(batch[1, : len(alone)], alone)
    assert gap(model(**processor("of", "2003", "ann", return_tensors="pt"))[0][0], alone) > 1e-4
    with pytest.raises(ValueError, match="no `timestamps`"):
        model(one.input_ids)
    model.save_pretrained(tmp_path / "saved")
    close(AUTO[task].from_pretrained(tmp_path / "saved")(**processor(**CALL))[0], batch)


def test_a_masked_lm_is_recognised_and_trains(tmp_path):
    save_encoder("modernbert", tmp_path)
    corpus = load_corpus(posts())
    model, processor = add_timestamps(tmp_path, "both", corpus=corpus)
    assert processor.decode(processor("abcdef", "2003", truncation=True, max_length=4).input_ids[0]) == "<s>ab</s>"
    before, contexts = copy.deepcopy(model.time_channel.state_dict()), TimelineDataset(corpus, processor, 32)
    trainer = TimestampTrainer(
        model=model, args=arguments(tmp_path), train_dataset=contexts, processing_class=processor
    )
    trainer.train()
    assert [name for name, weight in model.time_channel.named_parameters() if torch.equal(weight, before[name])] == []
    assert 0.05 < (next(iter(trainer.get_train_dataloader()))["labels"] != -100).float().mean() < 0.3
    with pytest.raises(ValueError, match="TimestampPaddingCollator"):
        TimestampCollator(processor)([contexts[0]])
    with pytest.raises(ValueError, match="is a masked LM"):
        add_timestamps(tmp_path, corpus=corpus, task="text-generation")


def test_a_causal_checkpoint_opens_bare_and_learns_to_classify_by_date(convert, tmp_path):
    causal, processor = convert("embedding", "gpt_neox", corpus=load_corpus(posts()), cycles=[])
    causal.save_pretrained(tmp_path)
    close(*(bare(**processor(**CALL))[0][0] for bare in (AutoModel.from_pretrained(tmp_path), causal.base_model)))
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=3)
    years = ["2002", "2010", "2018"]
    examples = [processor("a" * size, year) | {"label": n} for n, year in enumerate(years) for size in (1, 2, 3)]
    args = arguments(tmp_path, max_steps=30, learning_rate=3e-3)
    TimestampTrainer(model=model, args=args, train_dataset=examples, processing_class=processor).train()
    assert model.eval()(**processor(["aa"] * 3, years, return_tensors="pt")).logits.argmax(-1).tolist() == [0, 1, 2]


@pytest.mark.slow
def test_modernbert_fills_a_mask_as_before():
    model, processor = add_timestamps("answerdotai/ModernBERT-base", "both", time_range=RANGE)
    inputs = processor("The capital of France is [MASK].", "2010", return_tensors="pt")
    assert processor.decode(model(**inputs).logits[0, -3].argmax()) == " Paris"


@pytest.mark.parametrize("options", [{}, {"mode": "ordinal", "generator": "decay"}, {"unordered": True}])
def test_an_event_reads_the_labels_of_earlier_events_and_never_its_own(convert, options):
    model, processor = convert(**options)
    labeller = shake(TimestampForEventLabels.from_language_model(model, ["a", "b"]))
    frame = posts(3).assign(a=1, b=0)
    example = TimelineDataset(load_corpus(frame, labels=["a", "b"]), processor, 64, dropout=0)[0]
    batch = TimestampCollator(processor, max_length=128)([example, example])  # packed into one row
    labels = batch.pop("labels")
    ends = (labels[0, :, 0] != -100).nonzero()[:, 0]
    before = labeller(**batch, earlier_labels=labels).logits[0, ends]
    for flipped, expected in ((1, [2]), (2, [])):
        changed = labels.clone()
        changed[0, ends[flipped]] = 1 - changed[0, ends[flipped]]
        after = labeller(**batch, labels=changed).logits[0, ends]
        assert ((after - before).abs().amax(-1) > 1e-5).nonzero()[:, 0].tolist() == expected

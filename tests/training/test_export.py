"""Export: a stock checkpoint that predicts as ours does at one time."""

import json
import subprocess
import sys

import pytest
import torch
from helpers import CHAT_TEMPLATE, ONE_THREAD, close, refusal, saved_adapter, us
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GemmaTokenizer,
    GPTNeoXTokenizer,
    LlamaTokenizer,
    Qwen2Tokenizer,
)

from hf_timestamp import TimestampProcessor, export_checkpoint
from hf_timestamp.cli.main import main
from hf_timestamp.conversion.stock_tokenizer import stock_tokenizer
from hf_timestamp.training import export

TEXT = "The state of the Union is strong, and so are the other states."


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr(export, "SAMPLE_TOKENS", 16)


@pytest.fixture
def saved(convert, tmp_path):
    def save(mode="embedding", family="llama", **options):
        model, processor = convert(mode, family, start_token=True, **options)
        # A trained backbone's hidden states share a direction, which a random one lacks.
        model.get_input_embeddings().weight.data += 0.5 * torch.randn(32, generator=torch.Generator().manual_seed(0))
        model.save_pretrained(tmp_path / "ours")
        processor.save_pretrained(tmp_path / "ours")
        return model, processor

    return save


@torch.no_grad()
def divergence(model, processor, folder, time, source=None):
    inputs = processor(TEXT, time, source, return_tensors="pt")
    ids = AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    assert ids.tolist() == inputs.input_ids.tolist()
    stock = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False)
    ours, theirs = model(**inputs).logits.log_softmax(-1), stock(ids).logits.log_softmax(-1)
    return (ours.exp() * (ours - theirs)).sum(-1).mean().item()


@pytest.mark.parametrize(
    "family", ["llama", "qwen2", "qwen3", "gemma2", "gemma3_text", "mistral", "mixtral", "gpt_neox", "gpt2", "falcon"]
)
def test_an_export_predicts_as_the_model_does_at_its_time_and_source(saved, tmp_path, family):
    model, processor = saved(family=family)
    (done,) = export_checkpoint(tmp_path / "ours", tmp_path / "stock", "2003", "ann")
    config = json.loads((done.folder / "config.json").read_text())
    assert config["model_type"] == family and "auto_map" not in config and not list(done.folder.glob("*.py"))
    near = divergence(model, processor, done.folder, "2003", "ann")
    others = [divergence(model, processor, done.folder, *event) for event in (("2018", "ann"), ("2003", "bo"))]
    assert near < 0.2 * min(others) and done.divergence < 0.1 * done.unfolded_divergence


def test_the_fold_is_exact_where_the_layers_have_biases(saved, backbone, tmp_path):
    model, processor = saved(family="phi")
    assert model.config.lexicon_size and model.config.shifted_layers
    (done,) = export_checkpoint(tmp_path / "ours", tmp_path / "stock", "2003")
    inputs = processor(TEXT, "2003", return_tensors="pt")
    close(AutoModelForCausalLM.from_pretrained(done.folder)(inputs.input_ids).logits, model(**inputs).logits)


def test_the_command_merges_an_adapter_and_gives_each_time_a_folder(convert, tmp_path, capsys):
    model, processor = convert("embedding", "phi", start_token=True)
    adapted = saved_adapter(model, tmp_path / "adapter")
    processor.save_pretrained(tmp_path / "adapter")
    main(
        [
            "export",
            str(tmp_path / "adapter"),
            "--time",
            "2003",
            "2018-05-06 07:00",
            "unknown",
            "--output-dir",
            str(tmp_path / "out"),
        ]
    )
    assert capsys.readouterr().out.count("KL divergence from the model is 0.0000") == 3
    for name, time in {"2003": "2003", "2018-05-06-07-00": "2018-05-06 07:00", "unknown": None}.items():
        assert divergence(adapted, processor, tmp_path / "out" / name, time) < 1e-5
    assert "2018-05-06 07:00 UTC" in (tmp_path / "out/2018-05-06-07-00/README.md").read_text()
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["2003", "2018-05-06-07-00", "unknown"]


def test_an_export_loads_without_this_package(saved, tmp_path):
    saved(family="gpt_neox", write_date=True)
    export_checkpoint(tmp_path / "ours", tmp_path / "stock", "2003")
    code = """
import sys
sys.modules["hf_timestamp"] = sys.modules["peft"] = None
from transformers import AutoProcessor, pipeline
write = pipeline("text-generation", "stock", trust_remote_code=False)
write("Hello", max_new_tokens=2)
ids = AutoProcessor.from_pretrained("stock")("Hello").input_ids
print(type(write.model).__name__, repr(write.tokenizer.decode(ids)))
"""
    found = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=ONE_THREAD, capture_output=True, text=True)
    assert found.stdout.strip() == r"GPTNeoXForCausalLM '</s>Written in 2003.\nHello'", found.stderr


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
@pytest.mark.parametrize("write_date", [False, 'It\'s "{{ %Y }}"'])
def test_the_tokenizer_and_its_chat_template_open_as_the_processor_does(convert, tmp_path, family, write_date):
    _, processor = convert("embedding", family, start_token=True, write_date=write_date)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who?"}]

    def reloaded(name):
        stock_tokenizer(processor, us("2003")).save_pretrained(tmp_path / name)
        return AutoTokenizer.from_pretrained(tmp_path / name)

    plain = reloaded("plain")
    assert plain(["Hi", "Ho"]).input_ids == processor(["Hi", "Ho"], "2003").input_ids
    assert [plain.apply_chat_template(chat).input_ids] == processor([["Be brief.", "Who?"]], "2003").input_ids
    processor.chat_template = CHAT_TEMPLATE
    ours = processor.apply_chat_template([each | {"timestamp": "2003"} for each in chat], add_generation_prompt=True)
    assert [reloaded("chat").apply_chat_template(chat, add_generation_prompt=True).input_ids] == ours.input_ids


@pytest.mark.parametrize("kind", [GPTNeoXTokenizer, Qwen2Tokenizer, GemmaTokenizer, LlamaTokenizer])
def test_a_familys_own_tokenizer_class_keeps_the_opening(tmp_path, kind):
    vocab = {token: number for number, token in enumerate(["<unk>", "<s>", "</s>", *"▁\nĊHia023"])}
    processor = TimestampProcessor(kind(vocab=vocab, merges=[]), start_token=True, write_date="%Y")
    stock_tokenizer(processor, us("2003")).save_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path)(["Hi"]).input_ids == processor("Hi", "2003").input_ids


def test_the_written_date_alone_changes_no_weight(saved, tmp_path):
    model, processor = saved("ordinal", write_date=True, sources=[])
    (done,) = export_checkpoint(tmp_path / "ours", tmp_path / "stock", "2003")
    assert divergence(model, processor, done.folder, "2003") < 1e-6
    assert json.loads((done.folder / "config.json").read_text())["tie_word_embeddings"]


@pytest.mark.parametrize(
    ("options", "flags", "cause"),
    [
        ({"mode": "both"}, [], "turns RoPE"),
        ({"generator": "decay"}, [], "elapses between events"),
        ({"unordered": True}, [], "each event alone"),
        ({}, ["--source", "anne"], "no source 'anne'"),
        ({}, ["--time", "soon"], "cannot read 'soon'"),
        ({}, ["--time", "2003", "2003"], "both go to"),
        ({}, ["--load-in-4bit"], "quantised"),
    ],
)
def test_what_cannot_be_exported_is_refused_with_its_reason(saved, tmp_path, capsys, options, flags, cause):
    saved(**options)
    assert cause in refusal(
        capsys, "export", tmp_path / "ours", "--time", "2003", "--output-dir", tmp_path / "out", *flags
    )
    assert not (tmp_path / "out").exists()


def test_nothing_is_overwritten_and_a_failed_fold_is_not_written(saved, tmp_path, monkeypatch):
    saved()
    with pytest.raises(ValueError, match="not an empty folder"):
        export_checkpoint(tmp_path / "ours", tmp_path / "ours", "2003")
    monkeypatch.setattr(export, "fold_time", lambda model, batches: {"lm_head.weight": 9 * torch.randn(259, 32)})
    with pytest.raises(ValueError, match="does not fold"):
        export_checkpoint(tmp_path / "ours", tmp_path / "out", "2003")
    assert not (tmp_path / "out").exists()

"""What conversion reads from a pretrained model's files, and its check of the device."""

import shutil

import pytest
import torch
from helpers import RANGE, SIZES, refusal, save_encoder
from huggingface_hub import ModelCard
from transformers import AutoModel, AutoModelForCausalLM, BartConfig, T5Config

from hf_timestamp import add_timestamps


@pytest.mark.parametrize("config", [T5Config(), BartConfig()])
def test_an_encoder_decoder_is_refused_in_a_line(config, posts_csv, tmp_path, capsys):
    config.save_pretrained(tmp_path / "model")
    train = ["train", "--model", tmp_path / "model", "--data", posts_csv, "--output-dir", tmp_path / "run"]
    assert "is an encoder-decoder" in refusal(capsys, *train)


@pytest.mark.parametrize(("is_bare", "has_modules"), [(True, True), (True, False), (False, True)])
def test_an_embedding_model_gets_its_own_task(tmp_path, is_bare, has_modules):
    save_encoder("bert", tmp_path)
    if is_bare:
        AutoModel.from_pretrained(tmp_path).save_pretrained(tmp_path)
    if has_modules:
        (tmp_path / "modules.json").write_text("[]")
    model, processor = add_timestamps(tmp_path, time_range=RANGE)
    assert model.config.task == "feature-extraction" and processor.encoder
    assert model(**processor("ab", "2005", return_tensors="pt"))[0].shape == (1, 4, SIZES["hidden_size"])
    with pytest.raises(ValueError, match='an embedding model.*task="feature-extraction"'):
        add_timestamps(tmp_path, time_range=RANGE, task="text-generation")


@pytest.mark.parametrize(
    ("link", "kept", "text"),
    [
        ("LICENSE.txt", "LICENSE", "The terms"),
        ("https://example.org/terms", "https://example.org/terms", None),
        ("LICENSE.md", None, None),
        ("tokenizer.json", None, None),
    ],
)
def test_a_licence_link_leads_somewhere_in_every_later_save(backbone, tmp_path, link, kept, text):
    base = shutil.copytree(backbone(), tmp_path / "base")
    (base / "README.md").write_text(f"---\nlicense: other\nlicense_name: own\nlicense_link: {link}\n---\n")
    (base / "LICENSE.txt").write_text("The terms")
    add_timestamps(base, time_range=RANGE)[0].save_pretrained(tmp_path / "first")
    AutoModelForCausalLM.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    assert ModelCard.load(tmp_path / "second/README.md").data.license_link == kept
    assert [path.read_text() for path in (tmp_path / "second").glob("LICENSE*")] == ([text] if text else [])


@pytest.mark.parametrize("mode", ["embedding", "fixed_rotation", "rotation"])
def test_a_device_that_cuts_times_short_is_refused(backbone, monkeypatch, mode):
    unique = torch.unique

    def in_int32(values, **options):
        found, index = unique(values.int(), **options)
        return found.long(), index

    monkeypatch.setattr(torch, "unique", in_int32)
    with pytest.raises(ValueError, match="does not keep times exact"):
        add_timestamps(backbone(), mode, time_range=RANGE)

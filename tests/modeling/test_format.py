"""A checkpoint of format version 1 must give these outputs in every later release.

format_1.json (the causal model and its adapter) and format_1_others.json (every other kind of model) hold each folder's
JSON files and its tensors' names and shapes. The values come from a formula, so no weights are kept. Never write those
files again: a change that breaks this test needs a new format version and a migration.
"""

import json
import math
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch
import transformers
from helpers import byte_tokenizer, close, us
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoProcessor

import hf_timestamp.modeling  # noqa: F401  registers the Auto classes

CAUSAL, OTHERS = (
    json.loads(Path(__file__).with_name(name).read_text()) for name in ("format_1.json", "format_1_others.json")
)
CALL = {"text": [["ab", "x", "yz", "c"]], "timestamps": [["2003-04-05T06:07", None, "2018", "2027"]]}
CALL |= {"sources": [["ann", "bo", None, "dee"]], "return_tensors": "pt"}
SERIES_TIMES = torch.tensor([[us(time) for time in ("2000-03-01", "2001-07-04T12:00", "2003-11-30")]])


def fixed(name, shape):
    steps = torch.arange(math.prod(shape)).view(shape)
    if name.endswith("tokens"):
        return steps if len(steps) == 2 else 3 * steps  # a lexicon of two holds the event labels
    return (0.3 * torch.sin(steps.double() ** 2 + zlib.crc32(name.encode()) % 1000)).float()


def build(folders, root):
    for kind, files in folders.items():
        byte_tokenizer(bos=False).save_pretrained(root / kind)
        for name, content in files.items():
            if name.endswith(".safetensors"):
                save_file({key: fixed(key, shape) for key, shape in content.items()}, root / kind / name)
            else:
                (root / kind / name).write_text(json.dumps(content).replace("ROOT", root.as_posix()))


def load(folder):
    config = json.loads((folder / "config.json").read_text())
    auto = next(name for name, path in config["auto_map"].items() if path.endswith(config["architectures"][0]))
    model, report = getattr(transformers, auto).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@torch.no_grad()
def outputs(folder):
    model = load(folder)
    if model.config.model_type == "hf_timestamp_forecast":
        values = torch.tensor([[0.5, -1.0, 2.0]])
        return model(values, SERIES_TIMES, torch.tensor([us("2012-02-02")])).prediction
    if model.config.model_type == "hf_timestamp_trust":
        return model(fixed("values", (1, 3, 2)), SERIES_TIMES).weights
    return model(**AutoProcessor.from_pretrained(folder)(**CALL))[0][0, ..., :4]


@pytest.mark.parametrize("kind", ["checkpoint", "adapter"])
def test_format_1_gives_its_pinned_logits(tmp_path, kind):
    build(CAUSAL["folders"], tmp_path)
    close(outputs(tmp_path / kind), torch.tensor(CAUSAL["logits"][kind]))


@pytest.mark.parametrize("kind", OTHERS["folders"])
def test_every_other_kind_of_format_1_gives_its_pinned_outputs_and_saves_again(tmp_path, kind):
    build({kind: OTHERS["folders"][kind]}, tmp_path)
    expected = torch.tensor(OTHERS["outputs"][kind])
    close(outputs(tmp_path / kind), expected)
    load(tmp_path / kind).save_pretrained(tmp_path / "again")
    if (tmp_path / kind / "processor_config.json").exists():
        AutoProcessor.from_pretrained(tmp_path / kind).save_pretrained(tmp_path / "again")
    close(outputs(tmp_path / "again"), expected)


def test_a_backbone_from_a_later_transformers_names_that_release(convert, tmp_path):
    convert()[0].save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"transformers_version": "9.1.0"}
    config["text_config"]["model_type"] = "llama_9"
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="llama_9. It needs transformers 9.1.0"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.slow
def test_a_transformers_that_is_too_old_names_the_one_to_install(convert, tmp_path):
    convert()[0].save_pretrained(tmp_path / "model")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", tmp_path, "transformers<5"], check=True)
    code = "import transformers; transformers.AutoModelForCausalLM.from_pretrained('model', trust_remote_code=True)"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert 'pip install "transformers>=5.17"' in done.stderr

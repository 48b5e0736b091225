"""A checkpoint and an adapter of format version 1 must give these logits in every later release.

format_1.json holds their JSON files and their tensors' names and shapes. The values come from a formula, so no weights
are kept. Never write that file again: a change that breaks this test needs a new format version and a migration.
"""

import json
import math
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch
from helpers import byte_tokenizer, close
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoProcessor

PINNED = Path(__file__).with_name("format_1.json")
CALL = {"text": [["ab", "x", "yz", "c"]], "timestamps": [["2003-04-05T06:07", None, "2018", "2027"]]}
CALL |= {"sources": [["ann", "bo", None, "dee"]], "return_tensors": "pt"}


def fixed(name, shape):
    steps = torch.arange(math.prod(shape)).view(shape)
    if name.endswith("tokens"):
        return 3 * steps
    return (0.3 * torch.sin(steps.double() ** 2 + zlib.crc32(name.encode()) % 1000)).float()


def build(pinned, root):
    for kind, files in pinned["folders"].items():
        byte_tokenizer(bos=False).save_pretrained(root / kind)
        for name, content in files.items():
            if name.endswith(".safetensors"):
                save_file({key: fixed(key, shape) for key, shape in content.items()}, root / kind / name)
            else:
                (root / kind / name).write_text(json.dumps(content).replace("ROOT", root.as_posix()))


def logits(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model(**AutoProcessor.from_pretrained(folder)(**CALL)).logits[0, :, :4]


@pytest.mark.parametrize("kind", ["checkpoint", "adapter"])
def test_format_1_gives_its_pinned_logits(tmp_path, kind):
    pinned = json.loads(PINNED.read_text())
    build(pinned, tmp_path)
    close(logits(tmp_path / kind), torch.tensor(pinned["logits"][kind]))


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

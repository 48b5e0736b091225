"""Elapsed time, and the unordered context window."""

import copy

import numpy as np
import pytest
import torch
from helpers import ROWS, arguments, close, gap, generated, posts, row, trainer_for, us
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from hf_timestamp import TimestampCollator, add_timestamps, load_corpus
from hf_timestamp.cli.main import main
from hf_timestamp.modeling.configuration_timestamp import GENERATORS
from hf_timestamp.modeling.hooks import CACHE_ARGUMENT
from hf_timestamp.modeling.time_attention import KEY_BIAS_KEYWORD, key_bias_attention

YEAR_US = 31_556_952_000_000
SCALES = {"time_scales": ["month", 1e9]}
EVENTS = [("first", "2001", "ann"), ("the second", "2007", "bo"), ("3", None, None), ("fourth", "2004", "ann")]


def action(generator, name, seconds):
    """What the module does to a key `seconds` old, as a matrix; and the M that the paper would exponentiate."""
    turns, bias = generator(torch.tensor([[0, round(seconds * 1e6)]]), 2)
    found, expected = torch.eye(2, dtype=torch.float64), torch.zeros(2, 2, dtype=torch.float64)
    if turns is not None:
        angle, rate = (turns[0, 1, 0] - turns[0, 0, 0]).double(), generator.rates(generator.turn)[0]
        found = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()]).view(2, 2)
        expected[0, 1], expected[1, 0] = -rate, rate
    if name == "jordan":
        found[0, 1], expected[0, 1] = bias[0, 0, 0] - bias[0, 0, 1], -generator.slopes()[0]
    elif bias is not None:
        found, expected = found * (bias[0, 0, 0] - bias[0, 0, 1]).exp(), expected - generator.slopes()[0] * torch.eye(2)
    return found, expected


@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.parametrize("scale", [1e-3, 1e3, 3e9])
@torch.no_grad()
def test_each_generator_is_a_matrix_exponential_and_a_group(convert, name, scale):
    generator = convert("ordinal", generator=name, time_scales=[scale, scale])[0].time_channel.generator
    rng = np.random.default_rng(0)
    for _ in range(20):
        for parameter in generator.parameters():
            parameter[:] = rng.normal(0, 0.1)
        a, b = (rng.uniform(0, 3 * scale, 2) * 1e6).round() / 1e6
        (first, matrix), (second, _), (both, _) = (action(generator, name, seconds) for seconds in (a, b, a + b))
        close(first, torch.matrix_exp(a * matrix), 1e-5)
        close(both, first @ second, 1e-5)
        assert name == "jordan" or torch.linalg.matrix_norm(first, 2) < 1 + 1e-6


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.03), (torch.float16, 0.01)])
@torch.no_grad()
def test_the_bias_is_accurate_from_milliseconds_to_centuries(convert, dtype, tolerance):
    generator = convert("ordinal", generator="decay", time_scales=[1e-3, 3e9])[0].time_channel.generator
    gaps = torch.tensor([0, 1000, 2000, 100 * YEAR_US, 500, 1500, 3 * YEAR_US, 700] * 4)
    elapsed, (query, key, value) = gaps.cumsum(0)[None], torch.randn(3, 1, 2, 32, 16).to(dtype)
    ages = (elapsed[0, :, None] - elapsed[0]).double() / 1e6
    scores = query.double() @ key.double().mT / 4 - generator.slopes()[:, None, None] * ages
    expected = scores.masked_fill(torch.ones(32, 32).triu(1) > 0, -torch.inf).softmax(-1) @ value.double()
    found, _ = key_bias_attention(
        torch.nn.Module(), query, key, value, None, **{KEY_BIAS_KEYWORD: generator.bias(elapsed)}
    )
    close(found.transpose(1, 2).double(), expected, tolerance)


@pytest.mark.parametrize("name", GENERATORS)
def test_only_elapsed_time_matters(convert, backbone, name):
    model, processor = convert("ordinal", generator=name, **SCALES)
    inputs = row(processor, 0, return_tensors="pt")
    times = inputs.pop("timestamps")
    expected = model(**inputs, timestamps=times).logits
    close(model(**inputs, timestamps=times + 30 * YEAR_US).logits, expected)
    assert gap(model(**inputs, timestamps=us("2001") + (times - us("2001")) // 10).logits, expected) > 1e-2
    with pytest.raises(ValueError, match="no `timestamps`"):
        model(**inputs)
    fresh, _ = add_timestamps(backbone(), "ordinal", generator=name)
    close(
        fresh(inputs.input_ids, timestamps=times).logits,
        AutoModelForCausalLM.from_pretrained(backbone())(inputs.input_ids).logits,
    )


CASES = [("llama", "ordinal", {"generator": name}) for name in GENERATORS]
CASES += [("gpt_neox", "both", {"generator": "damped_rotation"}), ("gpt2", "embedding", {"generator": "jordan"})]
CASES += [("gemma3_text", "ordinal", {"generator": "damped_rotation"})]
UNORDERED = [
    ("llama", "both", {"generator": "damped_rotation"}),
    ("gpt_neox", "rotation", {}),
    ("gpt2", "embedding", {}),
]
CASES += [(family, mode, options | {"unordered": True}) for family, mode, options in UNORDERED]


@pytest.mark.parametrize(("family", "mode", "options"), CASES)
def test_caches_padding_packing_and_saving_change_nothing(convert, tmp_path, family, mode, options):
    model, processor = convert(mode, family, **options, **(SCALES if "generator" in options else {}))
    batch = processor(**ROWS, return_tensors="pt")
    tokens, logits = generated(model, batch, use_cache=False)
    for decoding in [{}, {"prefill_chunk_size": 5}] + [{"cache_implementation": "static"}] * (not processor.unordered):
        close(generated(model, batch, **decoding), (tokens, logits), 1e-3)
    alone = [row(processor, number, return_tensors="pt") for number in range(3)]
    close(torch.cat([generated(model, inputs)[1] for inputs in alone]), logits, 1e-3)
    packed = TimestampCollator(processor, max_length=100)(alone)
    assert len(packed["input_ids"]) == 1
    close(model(**packed).logits, torch.cat([model(**inputs).logits for inputs in alone], dim=1), 1e-3)
    model.save_pretrained(tmp_path)
    close(AutoModelForCausalLM.from_pretrained(tmp_path)(**packed).logits, model(**packed).logits)


def test_no_length_by_length_tensor_is_built(convert):
    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            shapes.append(tuple(getattr(result, "shape", ())))
            return result

    model, processor = convert("ordinal", generator="damped_rotation")
    inputs, shapes = processor([["a" * 50, "b" * 51]], [["2001", "2002"]], return_tensors="pt"), []
    with Shapes():
        model(**inputs, labels=inputs.input_ids).loss.backward()
    assert max(shape.count(103) for shape in shapes) == 1


@pytest.mark.parametrize(("family", "mode", "options"), UNORDERED)
def test_shuffling_an_unordered_context_leaves_the_query_alone(convert, family, mode, options):
    model, processor = convert(mode, family, unordered=True, **options)

    def query(events):
        texts, times, sources = zip(*events, ("why?", "2010", "bo"), strict=True)
        return model(**processor([texts], [times], [sources], return_tensors="pt")).logits[:, -5:]

    for order in ([3, 2, 1, 0], [2, 0, 3, 1]):
        close(query([EVENTS[number] for number in order]), query(EVENTS))
    for other in (("the sceond", "2007", "bo"), ("the second", "2009", "bo")):
        assert gap(query([EVENTS[0], other, *EVENTS[2:]]), query(EVENTS)) > 1e-3


def test_what_cannot_be_right_is_refused(convert):
    for family, options, message in [
        ("gpt2", {"generator": "rotation"}, "has no RoPE"),
        ("bloom", {"generator": "decay"}, 'attn_implementation="sdpa"'),
        ("falcon", {"generator": "jordan"}, "cannot take"),
        ("bloom", {"unordered": True}, "cannot take"),
        ("llama", {"generator": "decay", "task": "feature-extraction"}, 'can only be "rotation"'),
        ("llama", {"generator": "alibi"}, "generator is 'alibi'"),
    ]:
        with pytest.raises(ValueError, match=message):
            convert("ordinal", family, **options)
    model, processor = convert("ordinal", generator="decay")
    inputs = processor("ab", "2001", return_tensors="pt")
    with pytest.raises(ValueError, match="cached and new tokens together"):
        model(inputs.input_ids, timestamps=inputs.timestamps, cache=model(**inputs)[CACHE_ARGUMENT])
    model.set_attn_implementation("eager")
    with pytest.raises(ValueError, match='attn_implementation="sdpa"'):
        model(**inputs)


def test_a_forward_pass_never_changes_the_config(convert):
    model, processor = convert("ordinal", generator="decay", **SCALES)
    inputs = row(processor, 0, return_tensors="pt")
    expected = model(**inputs).logits
    model.set_attn_implementation("eager")
    model.set_attn_implementation("sdpa")
    close(model(**inputs).logits, expected, 0)
    model.base_model.config._attn_implementation = "sdpa"
    with pytest.raises(ValueError, match="set_attn_implementation"):
        model(**inputs)
    assert model.base_model.config._attn_implementation == "sdpa"


def test_a_checkpoint_of_another_release_keeps_its_attention_to_itself(convert, tmp_path):
    model, processor = convert("ordinal", generator="decay", **SCALES)
    inputs = row(processor, 0, return_tensors="pt")
    expected = model(**inputs).logits
    model.save_pretrained(tmp_path)
    code = tmp_path / "time_attention.py"
    code.write_text(code.read_text().replace("    remainder = bias[", "    remainder = 0 * bias["))
    other_class = get_class_from_dynamic_module("modeling_timestamp.TimestampForCausalLM", tmp_path)
    assert gap(other_class.from_pretrained(tmp_path)(**inputs).logits, expected) > 1e-2
    close(model(**inputs).logits, expected, 0)


@pytest.mark.parametrize("name", GENERATORS)
def test_each_rate_leaves_zero_in_training(backbone, tmp_path, name):
    corpus = load_corpus(posts())
    model, processor = add_timestamps(backbone(), "ordinal", corpus=corpus, generator=name, unordered=name == "decay")
    before = copy.deepcopy(model.time_channel.state_dict())
    trainer_for(model, processor, corpus, arguments(tmp_path)).train()
    assert before and all((weight != before[key]).all() for key, weight in model.time_channel.named_parameters())


def test_the_commands_take_a_generator(backbone, posts_csv, tmp_path, capsys):
    flags = ["--model", backbone(), "--data", posts_csv, "--max-steps", "2", "--context-length", "32", "--output-dir"]
    main(["train", *flags, str(tmp_path / "run"), "--generator", "jordan", "--unordered"])
    main(["inspect", str(tmp_path / "run")])
    main(["generate", str(tmp_path / "run"), "--time", "2003", "--reply-time", "2004", "--max-new-tokens", "2"])
    assert "generator jordan" in capsys.readouterr().out
    main(["compare", *flags, str(tmp_path / "arms"), "--seeds", "0", "--arms", "ordinal", "generator_decay"])
    assert "generator_decay ordinal" in capsys.readouterr().out

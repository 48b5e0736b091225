import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import CASES, MODES, ROWS, TIME_MODES, close, gap, logits, posts, row

from hf_timestamp import TimestampCollator, TimestampForCausalLM, load_corpus
from hf_timestamp.modeling.hooks import CACHE_ARGUMENT


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
@pytest.mark.parametrize("mode", TIME_MODES)
def test_the_date_of_a_single_document_matters(convert, mode, family):
    model, processor = convert(mode, family)
    early, late, unknown = (logits(model, processor, time) for time in ("2003", "2017", None))
    assert min(gap(early, late), gap(early, unknown), gap(late, unknown)) > 1e-2


@pytest.mark.parametrize("mode", MODES)
def test_sources_matter_in_every_mode(convert, mode):
    model, processor = convert(mode)
    ann, bo, unseen, missing = (logits(model, processor, "2005", name) for name in ("ann", "bo", "cy", None))
    assert min(gap(ann, bo), gap(ann, unseen)) > 1e-3
    assert torch.equal(unseen, missing)


def test_time_also_enters_before_the_output_head(convert):
    model, processor = convert("embedding", lexicon_size=0)
    projection = model.time_channel.projection
    model.time_channel.knot_shift.weight.data.zero_()
    model.time_channel.layer_shifts.weight.data.zero_()
    projection.weight.data[:32] = projection.bias.data[:32] = 0  # nothing is added to the input
    change = logits(model, processor, "2003") - logits(model, processor, "2017")
    assert change.abs().max() > 1e-2
    close(change, change[:, :1].expand_as(change))


def test_the_shift_holds_the_product_of_time_and_source(convert):
    model, processor = convert("embedding")
    inputs, channel = processor(**ROWS, return_tensors="pt"), model.time_channel
    channel.knot_shift.weight.data.zero_()
    time, source = channel.encoding(inputs["timestamps"][0, -1:]), channel.source_table(inputs["source_ids"][0, -1:])
    shift = channel.projection(torch.cat([time, source, time * source], -1))[:, :32] * model.config.embedding_scale
    embedded = model(**inputs, output_hidden_states=True).hidden_states[0][0, -1:]
    close(embedded, model.get_input_embeddings()(inputs["input_ids"][0, -1:]) + shift, 1e-6)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("family", "mode"), CASES)
def test_a_padded_row_equals_that_row_alone(convert, family, mode, side):
    model, processor = convert(mode, family)
    batch = processor(**ROWS, padding_side=side, return_tensors="pt")
    together = model(**batch).logits
    for number, mask in enumerate(batch["attention_mask"].bool()):
        close(together[number, mask], model(**row(processor, number, return_tensors="pt")).logits[0])


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("family", "mode"), CASES)
def test_a_packed_row_equals_that_row_alone(convert, family, mode, training):
    model, processor = convert(mode, family)
    examples = [row(processor, number, return_tensors="pt") for number in range(3)]
    batch = TimestampCollator(processor, max_length=64)(examples)
    assert len(batch["input_ids"]) == (3 if family == "bloom" else 1)
    output = model.train(training)(**batch)
    alone = [model(**example, labels=example["input_ids"]) for example in examples]
    lengths = [example["input_ids"].shape[1] for example in examples]
    parts = output.logits if family == "bloom" else output.logits[0].split(lengths)
    for part, expected, length in zip(parts, alone, lengths, strict=True):
        close(part[:length], expected.logits[0])
    close(output.loss, sum(o.loss * (n - 1) for o, n in zip(alone, lengths, strict=True)) / (sum(lengths) - 3))


def test_left_padding_adds_nothing_to_the_loss(convert):
    model, processor = convert()
    padded, plain = (row(processor, 1, return_tensors="pt", padding=p, max_length=12) for p in ("max_length", False))
    labels = padded["input_ids"].masked_fill(padded["attention_mask"] == 0, -100)
    close(model(**padded, labels=labels).loss, model(**plain, labels=plain["input_ids"]).loss)


@pytest.mark.parametrize("mode", TIME_MODES)
def test_no_call_goes_through_without_timestamps(convert, mode):
    model, _ = convert(mode)
    ids = torch.tensor([[5, 6, 7]])
    for call in (model, model.generate, model.language_model, model.base_model):
        with pytest.raises(ValueError, match="no `timestamps`"):
            call(ids)


def test_malformed_timestamps_are_refused(convert):
    model, processor = convert()
    inputs = dict(processor(**ROWS, return_tensors="pt"))
    with pytest.raises(TypeError, match="int64"):
        model(**inputs | {"timestamps": inputs["timestamps"].double()})
    with pytest.raises(ValueError, match="`timestamps` has shape"):
        model(**inputs | {"timestamps": inputs["timestamps"][:, 1:]})


def test_calling_the_decoder_directly_keeps_time(convert):
    model, processor = convert(lexicon_size=0)
    inputs = processor(**ROWS, return_tensors="pt")
    close(model.get_output_embeddings()(model.base_model(**inputs).last_hidden_state), model(**inputs).logits)


@pytest.mark.parametrize("name", ["cache", "past_key_values"])
def test_a_cache_is_taken_under_either_name(convert, name):
    model, processor = convert()
    inputs = row(processor, 0, return_tensors="pt")
    del inputs["attention_mask"]
    cache = model(**{key: value[:, :8] for key, value in inputs.items()})[CACHE_ARGUMENT]
    rest = model(**{key: value[:, 8:] for key, value in inputs.items()}, **{name: cache})
    close(rest.logits, model(**inputs).logits[:, 8:])


@pytest.mark.parametrize("route", ["cast", "load"])
@pytest.mark.parametrize("mode", ["embedding", "rotation"])
def test_times_one_second_apart_stay_distinct_in_bfloat16(convert, mode, route):
    dtype = torch.bfloat16 if route == "load" else torch.float32
    model, processor = convert(mode, cycles=["minute", "hour", "day"], dtype=dtype)
    before = copy.deepcopy(model.time_channel.state_dict())
    model.to(torch.bfloat16)
    close(model.time_channel.state_dict(), before, 0)
    one, two = (logits(model, processor, f"2019-06-01T12:00:0{second}") for second in (1, 2))
    assert one.dtype == torch.bfloat16 and gap(one, two) > 0


def test_autocast_does_not_reach_the_time_channel(convert):
    model, processor = convert()
    inputs = processor(**ROWS, return_tensors="pt")
    positions = torch.arange(inputs["input_ids"].shape[1])[None]
    arguments = (inputs["timestamps"], inputs["source_ids"], positions == 0)
    with torch.autocast("cpu", torch.bfloat16):
        found = model.time_channel(*arguments)
    close(found, model.time_channel(*arguments), 0)


@pytest.mark.parametrize("mode", TIME_MODES)
def test_dates_from_1565_to_2500_work(convert, mode):
    model, processor = convert(mode, time_range=("1565-01-01", "2500-01-01"))
    found = [logits(model, processor, time) for time in ("1565-01-01", "1565-01-02", "2499-12-31", "2500-01-01")]
    assert all(one.isfinite().all() for one in found)
    assert min(gap(found[0], found[1]), gap(found[2], found[3])) > 0
    narrow, processor = convert(mode)
    assert logits(narrow, processor, "1565").isfinite().all() and logits(narrow, processor, "2500").isfinite().all()


def test_each_distinct_time_is_encoded_once(convert):
    model, processor = convert()
    sizes = []
    for part in (model.time_channel.encoding, model.time_channel.angles):
        part.register_forward_pre_hook(lambda module, args: sizes.append(len(args[0])))
    model(**processor(**ROWS, return_tensors="pt"))
    assert sizes == [6, 6]


@pytest.mark.parametrize("options", [{}, {"mode": "ordinal", "generator": "decay"}])
def test_checkpointing_gives_the_same_gradients(convert, options):
    model, processor = convert(**options)
    inputs, parameters = processor(**ROWS, return_tensors="pt"), list(model.time_channel.parameters())
    plain = torch.autograd.grad(model.train()(**inputs, labels=inputs["input_ids"]).loss, parameters)
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable()
    close(torch.autograd.grad(model(**inputs, labels=inputs["input_ids"]).loss, parameters), plain, 1e-6)
    enable({"use_reentrant": True})
    with pytest.raises(ValueError, match="use_reentrant=False"):
        model(**inputs)


def test_reentrant_checkpointing_trains_all_of_the_default_but_its_layer_shifts(convert):
    model, processor = convert("embedding")
    inputs, channel = processor(**ROWS, return_tensors="pt"), model.time_channel
    loss = model.train()(**inputs, labels=inputs["input_ids"]).loss
    (plain,) = torch.autograd.grad(loss, channel.projection.weight)
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)({"use_reentrant": True})
    model(**inputs, labels=inputs["input_ids"]).loss.backward()
    close(channel.projection.weight.grad, plain, 1e-6)
    assert not channel.layer_shifts.weight.grad.any()


def test_copies_and_threads_share_no_state(convert):
    model, processor = convert()
    years = [str(year) for year in range(2001, 2017)]
    expected = [logits(model, processor, year) for year in years]
    with ThreadPoolExecutor(4) as pool:
        close(list(pool.map(lambda year: logits(model, processor, year), years)), expected, 0)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        close(logits(twin, processor, "2001"), expected[0], 0)
        twin.time_channel.angles.omega.data.zero_()
        assert gap(logits(twin, processor, "2001"), expected[0]) > 1e-2
    close(logits(model, processor, "2001"), expected[0], 0)


def test_the_forward_pass_compiles_as_one_graph(convert):
    model, processor = convert(corpus=load_corpus(posts()))
    inputs = processor(**ROWS, return_tensors="pt")
    with torch.no_grad():
        close(torch.compile(model, fullgraph=True, backend="eager")(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_each_attention_kernel_gives_the_same_logits(convert, tmp_path, attention):
    model, processor = convert()
    model.save_pretrained(tmp_path)
    loaded = TimestampForCausalLM.from_pretrained(tmp_path, attn_implementation=attention)
    assert loaded.config.text_config._attn_implementation == attention
    inputs = processor(**ROWS, return_tensors="pt")
    expected, real = model(**inputs).logits, inputs["attention_mask"].bool()
    close(loaded(**inputs).logits[real], expected[real])


@pytest.mark.parametrize("offloaded", ["layers.1", "time_channel"])
def test_a_device_map_with_offloading_keeps_time(convert, tmp_path, offloaded):
    model, processor = convert(family="gpt_neox", corpus=load_corpus(posts()))
    model.save_pretrained(tmp_path)
    parts = "embed_in emb_dropout layers.0 layers.1 final_layer_norm rotary_emb time_channel".split()
    places = {f"language_model.gpt_neox.{part}": "disk" if part == offloaded else "cpu" for part in parts}
    places |= {name: "cpu" for name, module in model.named_modules() if module is model.get_output_embeddings()}
    loaded = TimestampForCausalLM.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "disk")
    assert any(parameter.is_meta for parameter in loaded.parameters())
    close(logits(loaded, processor, "2003", "ann"), logits(model, processor, "2003", "ann"))

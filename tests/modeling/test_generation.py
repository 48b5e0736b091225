from threading import Thread

import pytest
import torch
from helpers import CASES, MODES, ROWS, close, gap, generated, posts, row, us
from transformers import AutoModelForCausalLM, TextIteratorStreamer

from hf_timestamp import load_corpus
from hf_timestamp.modeling.hooks import CACHE_ARGUMENT


@pytest.mark.parametrize(("family", "mode"), CASES)
def test_cached_generation_equals_uncached_and_each_row_alone(convert, family, mode):
    model, processor = convert(mode, family)
    batch = processor(**ROWS, return_tensors="pt")
    tokens, logits = generated(model, batch)
    close(generated(model, batch, use_cache=False), (tokens, logits))
    for number in range(3):
        close(generated(model, row(processor, number, return_tensors="pt"))[1][0], logits[number])


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}])
@pytest.mark.parametrize("mode", MODES)
def test_beams_and_samples_equal_their_uncached_runs(convert, mode, options):
    model, processor = convert(mode)
    batch = processor(**ROWS, return_tensors="pt")
    close(generated(model, batch, **options), generated(model, batch, use_cache=False, **options))


@pytest.mark.parametrize(
    "options", [{"cache_implementation": "static"}, {"prefill_chunk_size": 4}, {"prompt_lookup_num_tokens": 2}]
)
def test_other_decoding_paths_keep_each_tokens_time(convert, options):
    model, processor = convert()
    inputs = processor([["abab", "abab", "ab"]], [["2001", "2008", "2016"]], "ann", return_tensors="pt")
    close(generated(model, inputs, **options), generated(model, inputs))


@pytest.mark.parametrize("dated", [True, False])
def test_assisted_decoding_gives_the_models_own_tokens(convert, backbone, dated):
    model, processor = convert()
    assistant = convert("embedding")[0] if dated else AutoModelForCausalLM.from_pretrained(backbone())
    inputs = processor([["abab", "ab"]], [["2001", "2016"]], "ann", return_tensors="pt")
    close(generated(model, inputs, assistant_model=assistant), generated(model, inputs))


@pytest.mark.parametrize("mode", ["embedding", "rotation"])
def test_an_empty_last_event_gives_the_reply_its_own_time_and_source(convert, mode):
    model, processor = convert(mode)

    def reply(time, source):
        inputs = processor([["question", ""]], [["2001", time]], [["ann", source]], return_tensors="pt")
        return inputs, *generated(model, inputs)

    inputs, tokens, logits = reply("2015", "bo")
    stamps = {"timestamps": us("2015"), "source_ids": 2}
    whole = {name: torch.nn.functional.pad(inputs[name], (0, 6), value=value) for name, value in stamps.items()}
    close(logits, model(tokens, **whole).logits[:, -7:-1])
    assert gap(reply("2003", "bo")[2][:, 0], logits[:, 0]) > 1e-3  # from the reply's very first token
    assert gap(reply("2015", "ann")[2][:, 0], logits[:, 0]) > 1e-3


def test_tensors_longer_than_the_prompt_date_the_new_tokens(convert):
    model, processor = convert()
    inputs = processor("prompt", "2001", return_tensors="pt")
    later = torch.tensor([[us(str(year)) for year in range(2005, 2011)]])
    times = torch.cat([inputs["timestamps"], later], dim=1)
    tokens, logits = generated(model, {"input_ids": inputs["input_ids"], "timestamps": times})
    close(logits, model(tokens, timestamps=times).logits[:, -7:-1])


@pytest.mark.parametrize("mode", MODES)
def test_decoding_encodes_a_time_once_and_reads_no_value_back(convert, backbone, mode):
    model, processor = convert(mode, corpus=load_corpus(posts()))
    inputs, calls = processor(**ROWS, return_tensors="pt"), []
    model.time_channel.register_forward_pre_hook(lambda *args: calls.append(1))

    def reads(candidate, names, tokens):
        """The calls that would wait for a GPU."""
        with torch.profiler.profile() as profile:
            generated(candidate, {name: inputs[name] for name in names}, max_new_tokens=tokens)
        return sum(event.name in ("aten::item", "aten::nonzero", "aten::_unique2") for event in profile.events())

    pairs = (model, list(inputs)), (AutoModelForCausalLM.from_pretrained(backbone()), ["input_ids", "attention_mask"])
    ours, bare = (reads(*pair, 8) - reads(*pair, 3) for pair in pairs)
    assert ours <= bare and len(calls) == 4
    close(generated(model, inputs), generated(model, inputs, use_cache=False))


@pytest.mark.parametrize("with_ids", [False, True])
def test_a_prompt_of_embeddings_keeps_its_times(convert, with_ids):
    model, processor = convert()
    inputs = dict(processor([["abab", "ab"]], [["2001", "2016"]], "ann", return_tensors="pt"))
    expected, embeds = generated(model, inputs)[1], model.get_input_embeddings()(inputs["input_ids"])
    inputs = {name: value for name, value in inputs.items() if with_ids or name != "input_ids"}
    close(generated(model, inputs | {"inputs_embeds": embeds})[1], expected)


def test_streaming_gives_the_same_text(convert):
    model, processor = convert()
    inputs = dict(processor("prompt", "2001", return_tensors="pt"), max_new_tokens=8)
    streamer = TextIteratorStreamer(processor.tokenizer, timeout=60)
    Thread(target=model.generate, kwargs=inputs | {"streamer": streamer}).start()
    assert "".join(streamer) == processor.decode(model.generate(**inputs)[0])


def test_right_padding_is_refused(convert):
    model, processor = convert()
    with pytest.raises(ValueError, match='padding_side="left"'):
        model.generate(**processor(**ROWS, padding_side="right", return_tensors="pt"), max_new_tokens=2)


@pytest.mark.parametrize(("uncached_ids", "uncached_times"), [(True, True), (True, False), (False, True)])
def test_a_cached_prefix_may_be_left_out_of_the_tokens_and_of_the_times(convert, uncached_ids, uncached_times):
    model, processor = convert()
    inputs = processor([["ab", "cde", "fg"]], [["2001", "2009", "2018"]], [["ann", "bo", "ann"]], return_tensors="pt")
    settings = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**inputs, **settings).logits

    def call(first_time):
        cache = model(**{name: values[:, :3] for name, values in inputs.items()}, use_cache=True)[CACHE_ARGUMENT]
        given = {name: inputs[name][:, first_time:] for name in ("timestamps", "source_ids")}
        given |= {"input_ids": inputs.input_ids[:, 3 * uncached_ids :], "attention_mask": inputs.attention_mask}
        return model.generate(**given, **{CACHE_ARGUMENT: cache}, **settings).logits

    close(call(3 * uncached_times), expected)
    with pytest.raises(ValueError, match="3 are cached"):
        call(5)


def test_generating_past_the_last_position_says_so(convert):
    model, processor = convert("embedding", "gpt2")
    inputs = processor("a" * 1020, "2010", return_tensors="pt")
    assert model.generate(**inputs, min_new_tokens=5, max_new_tokens=5).shape[1] == 1025
    with pytest.raises(ValueError, match="only 1,024 positions"):
        model.generate(**inputs, min_new_tokens=6, max_new_tokens=6)

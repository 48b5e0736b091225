"""From a table of chats to examples."""

import json

import datasets
import numpy as np
import pandas as pd
import pytest
from helpers import CHAT_TEMPLATE, byte_tokenizer, us

from hf_timestamp import UNKNOWN_TIME, ChatDataset, TimelineDataset, TimestampProcessor, load_corpus, split_corpus

TOOL_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for message in messages %}<s>{{ message.role }}\n"
    "{% if message.tool_calls %}{% for call in message.tool_calls %}CALL {{ call.function | tojson }}{% endfor %}"
    "{% else %}{{ message.content.split('</think>')[-1] }}{% endif %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
PLAIN = [{"role": "user", "content": "Plan?"}, {"role": "assistant", "content": "Gold."}]


def processor_with(template=CHAT_TEMPLATE, **options):
    return TimestampProcessor(byte_tokenizer(bos=False), chat_template=template, **options)


def saved(tmp_path, rows, kind="jsonl"):
    path = tmp_path / f"chats.{kind}"
    if kind == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif kind == "csv":
        pd.DataFrame(rows).map(lambda cell: json.dumps(cell) if isinstance(cell, list) else cell).to_csv(path)
    else:
        datasets.Dataset.from_list(rows).to_parquet(path)
    return pd.read_parquet(path) if kind == "frame" else path


def scored_text(processor, example):
    return processor.decode(example["labels"][example["labels"] >= 0])


FORMS = {
    "conversation's time": {"messages": PLAIN, "date": "2020-05-01"},
    "messages' times": {"messages": [message | {"created_at": 1588291200} for message in PLAIN]},
    "one message's time": {"messages": [PLAIN[0] | {"time": None}, PLAIN[1] | {"time": "May 1, 2020"}]},
    "ShareGPT": {
        "conversations": [{"from": "human", "value": "Plan?"}, {"from": "gpt", "value": "Gold."}],
        "timestamp": "2020-05-01",
    },
    "parts": {
        "messages": [message | {"content": [{"type": "text", "text": message["content"]}]} for message in PLAIN],
        "time": "2020-05-01",
    },
}


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "frame"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_processors_own_example(tmp_path, form, kind):
    processor, corpus = processor_with(), load_corpus(saved(tmp_path, [FORMS[form]] * 2, kind))
    expected = processor.apply_chat_template([each | {"timestamp": "2020-05-01"} for each in PLAIN], return_labels=True)
    example = ChatDataset(corpus, processor, dropout=0)[1]
    assert len(corpus) == 2 and scored_text(processor, example) == "Gold.</s>"
    for name in ("input_ids", "timestamps", "labels"):
        assert example[name].tolist() == expected[name][0]


def test_a_message_outranks_its_conversation_and_a_control_moves_them_together(tmp_path):
    messages = [{"role": "system", "content": "Hi"}, PLAIN[0], PLAIN[1] | {"date": "2020-01-03", "who": "bo"}]
    corpus = load_corpus(saved(tmp_path, [{"messages": messages, "date": "2020-01-01", "who": "ann"}]), source="who")
    assert corpus["timestamp"][0].day == 3
    contexts = ChatDataset(corpus, processor_with(sources=["ann", "bo"]), dropout=0)
    assert list(dict.fromkeys(contexts[0]["timestamps"])) == [UNKNOWN_TIME, us("2020-01-01"), us("2020-01-03")]
    assert list(dict.fromkeys(contexts[0]["source_ids"])) == [0, 1, 2]
    moved = contexts.with_times(np.array([us("2010-01-03")]))[0]["timestamps"]
    assert list(dict.fromkeys(moved)) == [UNKNOWN_TIME, us("2010-01-01"), us("2010-01-03")]


CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"q": "</s>"}'}}
WITH_TOOLS = [
    PLAIN[0],
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "secret", "tool_call_id": "1"},
    {"role": "assistant", "content": "Gold."},
]


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("template", "written"), [(TOOL_TEMPLATE, "CALL {}"), (CHAT_TEMPLATE, "<tool_call>[{}]</tool_call>")]
)
def test_a_tool_call_is_scored_and_its_result_is_not(tmp_path, kind, template, written):
    messages = [{"tool_calls": None, "tool_call_id": None} | message for message in WITH_TOOLS]
    row = {"messages": messages, "time": "2020", "tools": [{"name": "listed"}]}
    processor = processor_with(template)
    example = ChatDataset(load_corpus(saved(tmp_path, [row], kind)), processor)[0]
    call = written.format('{"name": "look", "arguments": {"q": "</s>"}}')
    assert scored_text(processor, example) == f"{call}</s>Gold.</s>"
    assert (example["input_ids"] == processor.separator_id).sum() == 4
    assert ("listed" in processor.decode(example["input_ids"])) == (template == TOOL_TEMPLATE)


def test_a_call_may_hold_special_tokens_and_its_result_may_repeat_its_name(tmp_path):
    template = TOOL_TEMPLATE.replace("{{ call.function | tojson }}", "{{ call.function.name }}<s>more")
    result = "{% elif message.role == 'tool' %}{{ messages[1].tool_calls[0].function.name }}{{ message.content }}"
    template = template.replace("{% else %}", result + "{% else %}")
    processor = processor_with(template)
    example = ChatDataset(load_corpus(saved(tmp_path, [{"messages": WITH_TOOLS, "time": "2020"}])), processor)[0]
    assert scored_text(processor, example) == "CALL look<s>more</s>Gold.</s>"


def test_a_template_may_drop_the_reasoning_that_opens_a_reply(tmp_path):
    row = {"messages": [PLAIN[0], {"role": "assistant", "content": "<think>Hm</think>Gold."}], "time": "2020"}
    processor = processor_with(TOOL_TEMPLATE)
    assert scored_text(processor, ChatDataset(load_corpus(saved(tmp_path, [row])), processor)[0]) == "Gold.</s>"


@pytest.mark.parametrize("write_date", [None, "%Y"])
def test_a_long_chat_scores_each_reply_once_and_stays_in_one_split(tmp_path, write_date):
    rows = [
        {"messages": [message | {"time": str(year + turn)} for turn in range(5) for message in PLAIN]}
        for year in range(1900, 2000)
    ]
    splits, processor = split_corpus(load_corpus(saved(tmp_path, rows))), processor_with(write_date=write_date)
    assert sum(map(len, splits.values())) == 100
    contexts = ChatDataset(splits["heldout"], processor, context_length=32, dropout=0)
    assert "".join(scored_text(processor, each) for each in contexts) == "Gold.</s>" * 5 * len(splits["heldout"])
    assert max(len(each["input_ids"]) for each in contexts) <= 32 + 10 * bool(write_date)
    grown = split_corpus(splits["train"], heldout=0.5, trained_us=[[us("1900"), us("1990")]])
    assert all(times[0] > us("1990") for times in grown["heldout"]["message_times"])


@pytest.mark.parametrize(
    ("messages", "said"),
    [
        ([], "row 2 .*list of messages"),
        ([{"content": "a"}], 'row 2 .*message 1: .*"role"'),
        ([PLAIN[0], {"role": "assistant"}], 'row 2 .*message 2: .*"content"'),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "row 2 .*'image_url'"),
        ([PLAIN[0], PLAIN[1] | {"time": "soon"}], "row 2 .*'soon'"),
    ],
)
def test_a_bad_chat_is_named(tmp_path, messages, said):
    with pytest.raises(ValueError, match=said):
        load_corpus(saved(tmp_path, [{"messages": each, "time": "2020"} for each in (PLAIN, messages, PLAIN)]))


def test_chats_need_a_time_a_template_and_a_reply(tmp_path):
    with pytest.raises(ValueError, match="give each message"):
        load_corpus(saved(tmp_path, [{"messages": PLAIN}]))
    corpus = load_corpus(saved(tmp_path, [{"messages": PLAIN[:1], "time": "2020"}]))
    with pytest.raises(ValueError, match="Use ChatDataset"):
        TimelineDataset(corpus, processor_with())
    with pytest.raises(ValueError, match="no chat template"):
        ChatDataset(corpus, processor_with(None))
    with pytest.raises(ValueError, match='role "assistant"'):
        ChatDataset(corpus, processor_with())

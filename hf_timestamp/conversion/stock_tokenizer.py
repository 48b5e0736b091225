"""A plain tokenizer that opens each text and chat as our processor does at one time."""

import copy
import json
from typing import Any

from tokenizers import processors
from transformers import PreTrainedTokenizerFast

from ..modeling.processing_timestamp import TimestampProcessor

KEPT_SETTINGS = ("model_max_length", "model_input_names", "padding_side", "clean_up_tokenization_spaces")
# The first message is rebuilt from literals, the one form that llama.cpp's Jinja has too.
DATE_FIRST_MESSAGE = """\
{%- if messages[0]['content'] is string -%}
{%- set content = DATE + messages[0]['content'] -%}
{%- else -%}
{%- set content = [{'type': 'text', 'text': DATE}] + messages[0]['content'] -%}
{%- endif -%}
{%- set messages = [{'role': messages[0]['role'], 'content': content}] + messages[1:] -%}
"""
# For a backbone that has no template, since servers want one: the messages are a timeline, and the last is continued.
TIMELINE_TEMPLATE = """\
{{- OPENING -}}
{%- for message in messages -%}
{%- if not loop.first -%}{{- SEPARATOR -}}{%- endif -%}
{%- if message['content'] is string -%}{{- message['content'] -}}
{%- else -%}{%- for part in message['content'] -%}{{- part['text'] -}}{%- endfor -%}{%- endif -%}
{%- endfor -%}
"""


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _own_template(processor: TimestampProcessor) -> Any:
    return processor.chat_template or processor.tokenizer.chat_template


def _chat_template(processor: TimestampProcessor, date: str) -> Any:
    template = _own_template(processor)
    if template is None:
        opening = processor.tokenizer.decode(processor.prefix_ids) + date
        separator = processor.tokenizer.decode([processor.separator_id])
        return TIMELINE_TEMPLATE.replace("SEPARATOR", _literal(separator)).replace("OPENING", _literal(opening))
    preamble = DATE_FIRST_MESSAGE.replace("DATE", _literal(date)) if date else ""
    if isinstance(template, dict):
        return {name: preamble + text for name, text in template.items()}
    return preamble + template


def _opening_texts_with(tokenizer: Any, opening_ids: list[int]) -> Any:
    """It is of the generic class, since GPT-NeoX's own would drop the opening as it loads."""
    tokens = tokenizer.convert_ids_to_tokens(opening_ids)
    name = tokens[0] if len(tokens) == 1 else "opening"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=[name, "$A"],
        pair=[name, "$A", "$B:1"],
        special_tokens=[{"id": name, "ids": opening_ids, "tokens": tokens}],
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        **tokenizer.special_tokens_map,
        **{name: getattr(tokenizer, name) for name in KEPT_SETTINGS},
    )


def stock_tokenizer(processor: TimestampProcessor, time_us: int) -> Any:
    """A copy of the processor's tokenizer that itself adds the start token, and any written date."""
    tokenizer = copy.deepcopy(processor.tokenizer)
    tokenizer.init_kwargs.pop("auto_map", None)
    tokenizer.init_kwargs.pop("processor_class", None)
    tokenizer._processor_class = None
    date = processor.date_line(time_us)
    opening_ids = [*processor.prefix_ids, *processor.tokenize([date])[0]]
    if tokenizer("a")["input_ids"] != [*opening_ids, *processor.tokenize(["a"])[0]]:
        tokenizer = _opening_texts_with(tokenizer, opening_ids)
        # llama.cpp knows no other opening. It would put this before a chat too, where the processor puts nothing.
        if len(processor.prefix_ids) == 1 and _own_template(processor) is None:
            tokenizer.bos_token_id = processor.prefix_ids[0]
    tokenizer.chat_template = _chat_template(processor, date)
    return tokenizer

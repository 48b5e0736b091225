"""The text-generation pipeline, with a time and a source."""

from dataclasses import dataclass
from typing import Any

from transformers import TextGenerationPipeline

from .injection import COLUMNS
from .processing_timestamp import NOT_GIVEN, is_sequence
from .times import TIME_OPTIONS

READING_OPTIONS = (*TIME_OPTIONS, "split_special_tokens")


@dataclass
class _Dated:
    text: str
    settings: dict[str, Any]


class TimestampPipeline(TextGenerationPipeline):
    """Also takes `timestamp=` and `source=`: one value, or a list with one for each prompt.

    In a chat, they are those of the reply, and of any message that has none of its own. The processor's `timezone=`
    and its other options for reading times work too.
    """

    _load_processor = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("processor") is None:
            raise ValueError("TimestampPipeline needs the model's `processor`.")
        super().__init__(*args, **{"tokenizer": kwargs["processor"].tokenizer} | kwargs)
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token_id = self.processor.separator_id

    def check_model_type(self, supported_models: Any) -> None:
        """The stock check knows only the classes that are built into transformers."""

    def __call__(self, text_inputs: Any, **kwargs: Any) -> Any:
        each = {name: list(kwargs.pop(name)) for name in ("timestamp", "source") if is_sequence(kwargs.get(name))}
        for name, values in each.items():
            if not isinstance(text_inputs, list) or [type(text) for text in text_inputs] != [str] * len(values):
                raise ValueError(f"`{name}` has {len(values)} values, so it needs a list of {len(values)} texts.")
        if each:
            text_inputs = [_Dated(text, {name: each[name][n] for name in each}) for n, text in enumerate(text_inputs)]
        return super().__call__(text_inputs, **kwargs)

    def _sanitize_parameters(self, **kwargs: Any) -> tuple[dict, dict, dict]:
        if kwargs.get("handle_long_generation") or kwargs.get("tokenizer_encode_kwargs"):
            raise ValueError("Use truncation= and max_length=, not handle_long_generation or tokenizer_encode_kwargs.")
        dated = {name: kwargs.pop(name) for name in ("timestamp", "source", *READING_OPTIONS) if name in kwargs}
        before, during, after = super()._sanitize_parameters(**kwargs)
        return before | dated, during, after

    def preprocess(self, prompt_text: Any, prefix: str = "", **options: Any) -> Any:
        if isinstance(prompt_text, _Dated):
            prompt_text, options = prompt_text.text, options | prompt_text.settings
        if isinstance(prompt_text, str):
            names = ("add_special_tokens", "truncation", "max_length", *READING_OPTIONS)
            passed = {name: options[name] for name in names if name in options}
            time = options.get("timestamp", NOT_GIVEN)
            inputs = self.processor(prefix + prompt_text, time, options.get("source"), return_tensors="pt", **passed)
        else:
            dated = {name: options[name] for name in ("timestamp", "source") if name in options}
            continues = options.get("continue_final_message", prompt_text.messages[-1]["role"] == "assistant")
            inputs = self.processor.apply_chat_template(
                [dated | message for message in prompt_text.messages],
                add_generation_prompt=not continues,
                continue_final_message=continues,
                return_tensors="pt",
                **{f"reply_{name}": value for name, value in dated.items()},
                **{name: options[name] for name in ("tools", "documents", *READING_OPTIONS) if name in options},
            )
        return {**inputs, "prompt_text": prompt_text}

    def _forward(self, model_inputs: dict[str, Any], **generate_kwargs: Any) -> Any:
        dated = {name: model_inputs[name] for name in COLUMNS if name in model_inputs}
        return super()._forward(model_inputs, **generate_kwargs, **dated)

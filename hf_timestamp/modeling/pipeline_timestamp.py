"""The text-generation pipeline, with a time and a source."""

from dataclasses import dataclass
from typing import Any

from transformers import TextGenerationPipeline

from .configuration_timestamp import TIME_INPUTS
from .processing_timestamp import is_sequence
from .time_parsing import TIME_OPTIONS

READING_OPTIONS = (*TIME_OPTIONS, "split_special_tokens")


@dataclass
class _DatedPrompt:
    text: str
    options: dict[str, Any]


class TimestampPipeline(TextGenerationPipeline):
    """The text-generation pipeline, whose calls also take `timestamp=` and `source=`.

    Each is one value, or a list with one for each prompt. In a chat, they are those of the reply, and of any message
    that has none of its own. The processor's `timezone=` and its other options for reading times work too.

    Args:
        model: A converted causal model.
        processor: Its processor.
        kwargs: Those of `TextGenerationPipeline`, and defaults for the calls.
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
        per_prompt = {name: list(kwargs.pop(name)) for name in ("timestamp", "source") if is_sequence(kwargs.get(name))}
        if not per_prompt:
            return super().__call__(text_inputs, **kwargs)
        are_texts = isinstance(text_inputs, list) and all(isinstance(text, str) for text in text_inputs)
        for name, values in per_prompt.items():
            if not are_texts or len(text_inputs) != len(values):
                raise ValueError(f"`{name}` has {len(values)} values, so it needs a list of {len(values)} texts.")
        prompts = [
            _DatedPrompt(text, {name: values[index] for name, values in per_prompt.items()})
            for index, text in enumerate(text_inputs)
        ]
        return super().__call__(prompts, **kwargs)

    def _sanitize_parameters(self, **kwargs: Any) -> tuple[dict, dict, dict]:
        if kwargs.get("handle_long_generation") or kwargs.get("tokenizer_encode_kwargs"):
            raise ValueError("Use truncation= and max_length=, not handle_long_generation or tokenizer_encode_kwargs.")
        own_params = {name: kwargs.pop(name) for name in ("timestamp", "source", *READING_OPTIONS) if name in kwargs}
        preprocess_params, forward_params, postprocess_params = super()._sanitize_parameters(**kwargs)
        return preprocess_params | own_params, forward_params, postprocess_params

    def preprocess(self, prompt_text: Any, prefix: str = "", **options: Any) -> Any:
        if isinstance(prompt_text, _DatedPrompt):
            options |= prompt_text.options
            prompt_text = prompt_text.text
        if isinstance(prompt_text, str):
            inputs = self.processor(
                prefix + prompt_text,
                return_tensors="pt",
                **_select(options, "timestamp", "source", "add_special_tokens", "truncation", "max_length"),
                **_select(options, *READING_OPTIONS),
            )
        else:
            reply = _select(options, "timestamp", "source")
            continues = options.get("continue_final_message", prompt_text.messages[-1]["role"] == "assistant")
            inputs = self.processor.apply_chat_template(
                [reply | message for message in prompt_text.messages],
                add_generation_prompt=not continues,
                continue_final_message=continues,
                return_tensors="pt",
                **{f"reply_{name}": value for name, value in reply.items()},
                **_select(options, "tools", "documents", *READING_OPTIONS),
            )
        return {**inputs, "prompt_text": prompt_text}

    def _forward(self, model_inputs: dict[str, Any], **generate_kwargs: Any) -> Any:
        return super()._forward(model_inputs, **generate_kwargs, **_select(model_inputs, *TIME_INPUTS))


def _select(values: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: values[name] for name in names if name in values}

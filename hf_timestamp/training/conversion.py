"""`add_timestamps`: a pretrained model in, the same model with a time channel out."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import datasets
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ..data.store import corpus_times
from ..modeling import TimestampConfig, TimestampForCausalLM, TimestampProcessor
from ..modeling.configuration_timestamp import (
    EMBEDDING_MODES,
    LEARNED_ROTATION_MODES,
    MODES,
    ROTATION_MODES,
    require_choice,
)
from ..modeling.modeling_timestamp import find_decoder
from ..modeling.rotary import probe_rope
from ..modeling.times import parse_times
from .fitting import (
    calendar_cycles,
    check_sources,
    common_tokens,
    fit_knots,
    fit_range,
    fit_sources,
    parse_cycles,
    search_cycles,
    wording_signals,
)
from .measuring import has_plain_head, measure_input, measure_output
from .selfcheck import Probe

logger = logging.getLogger(__name__)

FOUND_CYCLE_GAIN = 8.0
QUIETING = 0.0
LEXICON_SIZE = 10_000


def is_converted(name_or_path: str | os.PathLike, **hub_kwargs: Any) -> bool:
    return isinstance(AutoConfig.from_pretrained(name_or_path, trust_remote_code=False, **hub_kwargs), TimestampConfig)


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def load_checkpoint(name_or_path: str | os.PathLike, **kwargs: Any) -> tuple[TimestampForCausalLM, TimestampProcessor]:
    """A converted model and its processor, run by the installed code."""
    if not is_converted(name_or_path):
        raise ValueError(f"{name_or_path} has no time channel. Make a checkpoint with `hf-timestamp train`.")
    return TimestampForCausalLM.from_pretrained(name_or_path, **kwargs), TimestampProcessor.from_pretrained(
        name_or_path
    )


def add_timestamps(
    name_or_path: str | os.PathLike,
    mode: str = "embedding",
    *,
    corpus: datasets.Dataset | None = None,
    time_range: Sequence[Any] | None = None,
    sources: Sequence[str] | None = None,
    min_source_count: int = 3,
    cycles: Sequence[Any] | None = None,
    encoding: str = "fitted",
    encoding_dim: int = 32,
    lexicon_size: int = LEXICON_SIZE,
    start_token: bool = False,
    angles: str = "fitted",
    dtype: torch.dtype | str = torch.float32,
    **load_kwargs: Any,
) -> tuple[TimestampForCausalLM, TimestampProcessor]:
    """Loads a causal LM and adds a time channel that changes nothing until it is trained.

    Args:
        name_or_path: A Hub name or a folder.
        mode: "ordinal", "embedding", "fixed_rotation", "rotation" or "both".
        corpus: The training split, which gives the range and the sources.
        time_range: The first and last time, in place of the corpus's.
        sources: The source names, in place of the corpus's.
        min_source_count: A source with fewer events in the corpus shares the "unknown" entry.
        cycles: Periods as names ("hour", "day", "week", "year"), seconds or timedeltas. By default, those that a
            search finds in the corpus's wording, and day, week and year as far as the corpus can resolve them.
        encoding: "fitted", or the papers' own forms, "paper000" and "paper002".
        lexicon_size: How many of the corpus's commonest tokens have their logits follow the time directly.
        start_token: Whether the processor puts the end-of-text token before a text that has no BOS token.
        angles: "fitted", or "paper003".
        dtype: The backbone's. The time channel is always float32.
        load_kwargs: Passed to `AutoModelForCausalLM.from_pretrained`.

    Raises:
        ValueError: If time would have no effect on this backbone in this mode, or a wrong one.
    """
    require_choice("mode", mode, MODES)
    times = None if corpus is None else corpus_times(corpus)
    if time_range is not None:
        bounds = parse_times([list(time_range)])
        if len(bounds) != 2 or bounds[0] > bounds[1]:
            raise ValueError(f"time_range is {time_range!r}; give the first time and then the last.")
        origin_us, range_us = fit_range(bounds)
    elif times is not None:
        origin_us, range_us = fit_range(times)
    elif mode == "ordinal":
        origin_us, range_us = 0, 1
    else:
        raise ValueError('Give the training `corpus`, or a `time_range` such as ("2004-01-01", "2026-01-01").')
    if sources is None:
        sources = [] if corpus is None else fit_sources(corpus, min_source_count)
        if not sources and corpus is not None and "source" in corpus.column_names:
            logger.warning(f"No source has {min_source_count} events, so the model has no source embeddings.")
    sources = check_sources(sources)
    config = TimestampConfig(
        mode=mode,
        origin_us=origin_us,
        range_us=range_us,
        cycles_seconds=calendar_cycles(range_us, times) if cycles is None else parse_cycles(cycles),
        knots_us=[] if times is None else fit_knots(times, origin_us, origin_us + range_us),
        encoding=encoding,
        encoding_dim=encoding_dim,
        angles=angles,
        num_sources=len(sources) + 1 if sources else 0,
        base_model_name=None if os.path.isdir(name_or_path) else str(name_or_path),
    )

    hub = {k: load_kwargs[k] for k in ("revision", "token", "cache_dir", "subfolder") if k in load_kwargs}
    if is_converted(name_or_path, **hub):
        raise ValueError(f"{name_or_path} already has a time channel. Load it with AutoModelForCausalLM.")
    tokenizer = AutoTokenizer.from_pretrained(
        name_or_path, padding_side="left", clean_up_tokenization_spaces=False, **hub
    )
    processor = TimestampProcessor(
        tokenizer, sources, config.uses_time, start_token=start_token, chat_template=tokenizer.chat_template
    )
    embeds = mode in EMBEDDING_MODES and encoding == "fitted"
    if corpus is not None and cycles is None and (embeds or (mode in LEARNED_ROTATION_MODES and angles == "fitted")):
        found = search_cycles(*wording_signals(corpus, processor), encoding_dim, config.cycles_seconds)
        config.found_cycles_seconds, config.cycles_seconds = found, list(dict.fromkeys(found + config.cycles_seconds))
    backbone = AutoModelForCausalLM.from_pretrained(name_or_path, dtype=dtype, **load_kwargs)
    tokens = common_tokens(corpus, processor, lexicon_size) if embeds and corpus is not None else ()
    model, processor.can_pack = wrap(backbone, config, tokens)
    return model, processor


def wrap(backbone: Any, config: TimestampConfig, tokens: Any = ()) -> tuple[TimestampForCausalLM, bool]:
    """Completes `config` from the backbone, wraps it and checks the result. Also says whether examples can pack."""
    probe = Probe(backbone.eval(), config)
    config._attn_implementation = backbone.config._attn_implementation
    config.text_config, config.dtype = backbone.config, backbone.dtype
    config.text_config.name_or_path = ""  # it would put a local path into every checkpoint
    config.embedding_size, config.embedding_scale = measure_input(backbone, config.encoding_dim)
    config.output_size, config.output_scale = measure_output(backbone, config.encoding_dim)
    config.plain_head = has_plain_head(backbone)
    config.lexicon_size = len(tokens) if config.plain_head else 0
    config.rope_pairs, config.rope_layout = probe_rope(find_decoder(backbone))
    if config.mode in ROTATION_MODES and not config.rope_pairs:
        raise ValueError(
            f'The mode "{config.mode}" turns RoPE angles, and {backbone.config.model_type} has no RoPE that can be '
            'turned. Use mode="embedding".'
        )
    model = TimestampForCausalLM(config, backbone).eval()
    if (encoding := model.time_channel.encoding) is not None:
        # A cycle that the search found is known to matter, so it starts louder than the oscillators that only might.
        encoding.periodic_norm.weight.data[: 2 * len(config.found_cycles_seconds)] = FOUND_CYCLE_GAIN
        if config.encoding == "fitted":
            loudness = (encoding.bank.period_us / config.range_us).clamp(1 / config.drift_turns, 1) ** QUIETING
            found = 2 * len(config.found_cycles_seconds)
            encoding.periodic_norm.weight.data[found:] = loudness[found:]
    if (lexicon := model.time_channel.lexicon) is not None:
        lexicon.tokens.copy_(torch.as_tensor(tokens))
    model.time_channel.to(backbone.get_input_embeddings().weight.device)
    return model, probe.check(model)

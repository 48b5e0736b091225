"""`add_timestamps`: a pretrained model in, the same model with a time channel out."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import datasets
import torch
from huggingface_hub import metadata_load
from transformers import AutoConfig, AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING
from transformers.utils import cached_file
from yaml import YAMLError

from ..data.store import corpus_times, how_read
from ..modeling import TASKS, TimestampConfig, TimestampProcessor
from ..modeling.adapter_base import Origin, hub_options
from ..modeling.attaching import find_decoder
from ..modeling.configuration_timestamp import (
    EMBEDDING_MODES,
    LEARNED_ROTATION_MODES,
    MODES,
    ROTATION_MODES,
    TURNING_GENERATORS,
    require_choice,
)
from ..modeling.rotary import probe_rope
from ..modeling.times import TimeFormat, parse_times
from .fitting import (
    MIN_SOURCE_COUNT,
    calendar_cycles,
    check_sources,
    common_tokens,
    fit_drift_turns,
    fit_knots,
    fit_quantiles,
    fit_range,
    fit_sources,
    fit_time_scales,
    parse_cycles,
    search_cycles,
    well_sampled,
    wording_signals,
)
from .loading import is_converted
from .measuring import has_plain_head, measure_input, measure_output
from .selfcheck import Probe
from .trained_times import set_trained_spans

logger = logging.getLogger(__name__)

CYCLE_GAIN = 8.0
LEXICON_SIZE = 10_000


def _task_of(config: Any) -> str:
    """The task of the head that a checkpoint was saved with."""
    architecture = (config.architectures or [""])[0]
    tasks = {"ForMaskedLM": "fill-mask", "ForSequenceClassification": "text-classification"}
    return next((task for ending, task in tasks.items() if architecture.endswith(ending)), "text-generation")


def _licence(name_or_path: str | os.PathLike, **hub: Any) -> dict[str, Any]:
    card = cached_file(
        name_or_path,
        "README.md",
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **hub,
    )
    try:
        metadata = (card and metadata_load(card)) or {}
    except (ValueError, YAMLError):  # a broken card is no reason to refuse its model
        return {}
    return {name: metadata[name] for name in ("license", "license_name", "license_link") if name in metadata}


def add_timestamps(
    name_or_path: str | os.PathLike,
    mode: str = "embedding",
    *,
    corpus: datasets.Dataset | None = None,
    time_range: Sequence[Any] | None = None,
    sources: Sequence[str] | None = None,
    min_source_count: int = MIN_SOURCE_COUNT,
    cycles: Sequence[Any] | None = None,
    drift_turns: float | None = None,
    encoding: str = "fitted",
    encoding_dim: int = 32,
    lexicon_size: int = LEXICON_SIZE,
    start_token: bool = False,
    angles: str = "fitted",
    generator: str | None = None,
    time_scales: Sequence[Any] | None = None,
    unordered: bool = False,
    task: str | None = None,
    dtype: torch.dtype | str = torch.float32,
    **load_kwargs: Any,
) -> tuple[Any, TimestampProcessor]:
    """Loads a language model and adds a time channel that changes nothing until it is trained.

    Args:
        name_or_path: A Hub name or a folder.
        mode: "ordinal", "embedding", "fixed_rotation", "rotation" or "both".
        corpus: The training split, which gives the range and the sources, and how times are read.
        time_range: The first and last time, in place of the corpus's.
        sources: The source names, in place of the corpus's.
        min_source_count: A source with fewer events in the corpus shares the "unknown" entry.
        cycles: Periods as names ("hour", "day", "week", "year"), seconds or timedeltas. By default, those that a
            search finds in the corpus's wording, and day, week and year as far as the corpus can resolve them.
        drift_turns: How often the fastest drift oscillator turns in the range. By default 40, or a quarter of the
            turns of the slowest cycle if that is fewer.
        encoding: "fitted", or the papers' own forms, "paper000" and "paper002".
        lexicon_size: How many of the corpus's commonest tokens have their logits follow the time directly.
        start_token: Whether the processor puts the end-of-text token before a text that has no BOS token.
        angles: "fitted", or "paper003".
        generator: Adds an encoding of elapsed time: "rotation", "decay", "damped_rotation" or "jordan".
        time_scales: The shortest and longest gap that it should tell apart, written like `cycles`. By default, the
            corpus's median gap and its range.
        unordered: Each event of a timeline is read alone, and the last one reads all the others.
        task: "text-generation", "fill-mask", "text-classification" or "feature-extraction". By default, that of the
            head that the model was saved with.
        dtype: The backbone's. The time channel is always float32.
        load_kwargs: Passed to the backbone's `from_pretrained`.

    Raises:
        ValueError: If time would have no effect on this backbone in this mode, or a wrong one.
    """
    require_choice("mode", mode, MODES)
    if lexicon_size < 0:
        raise ValueError(f"lexicon_size is {lexicon_size}; give 0 for no lexicon.")
    if drift_turns is not None and not 0 < drift_turns < 1e9:
        raise ValueError(f"drift_turns is {drift_turns}; it must be a positive number.")
    times = None if corpus is None else corpus_times(corpus)
    reading = {} if corpus is None else how_read(corpus)
    if time_range is not None:
        bounds = parse_times([list(time_range)], TimeFormat(time_defaults=reading.get("time_defaults")))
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
    if times is not None:
        times = times[(origin_us <= times) & (times <= origin_us + range_us)]
    calendar = calendar_cycles(range_us, times)
    usual_cycles = calendar if times is None else well_sampled(calendar, range_us, times)
    config = TimestampConfig(
        mode=mode,
        origin_us=origin_us,
        range_us=range_us,
        cycles_seconds=usual_cycles if cycles is None else parse_cycles(cycles),
        knots_us=[] if times is None else fit_knots(times, origin_us, origin_us + range_us),
        encoding=encoding,
        encoding_dim=encoding_dim,
        angles=angles,
        generator=generator,
        unordered=unordered,
        num_sources=len(sources) + 1 if sources else 0,
        base_model_name=None if os.path.isdir(name_or_path) else str(name_or_path),
    )
    if times is not None and len(times):
        config.num_events, config.quantiles_us = len(times), fit_quantiles(times)
    if time_scales is not None:
        config.generator_seconds = sorted(parse_cycles(time_scales))
        if generator is None or len(config.generator_seconds) != 2:
            raise ValueError(f"time_scales is {time_scales!r}; give two lengths of time, and a `generator`.")
    elif range_us > 1:
        config.generator_seconds = fit_time_scales(range_us, times if generator else None)

    hub = hub_options(load_kwargs)
    if is_converted(name_or_path, **hub):
        raise ValueError(f"{name_or_path} already has a time channel. Load it with AutoModelForCausalLM.")
    stock = AutoConfig.from_pretrained(name_or_path, trust_remote_code=False, **hub)
    config.task, config.base_model_license = task or _task_of(stock), _licence(name_or_path, **hub)
    require_choice("task", config.task, tuple(TASKS))
    causal = config.task == "text-generation"
    if causal and _task_of(stock) == "fill-mask":
        raise ValueError(f'{name_or_path} is a masked LM, not a causal one. Use add_timestamps with task="fill-mask".')
    tokenizer = AutoTokenizer.from_pretrained(
        name_or_path, padding_side="left" if causal else "right", clean_up_tokenization_spaces=False, **hub
    )
    encoder = not causal and type(stock) in MODEL_FOR_MASKED_LM_MAPPING
    processor = TimestampProcessor(
        tokenizer,
        sources,
        config.uses_time,
        False,
        start_token,
        encoder,
        unordered,
        chat_template=tokenizer.chat_template,
        **reading,
    )
    embeds = mode in EMBEDDING_MODES and encoding == "fitted"
    if corpus is not None and cycles is None and (embeds or (mode in LEARNED_ROTATION_MODES and angles == "fitted")):
        found = search_cycles(*wording_signals(corpus, processor), encoding_dim, calendar)
        config.found_cycles_seconds, config.cycles_seconds = found, list(dict.fromkeys(found + config.cycles_seconds))
    config.drift_turns = drift_turns or fit_drift_turns(range_us, config.cycles_seconds)
    backbone = TASKS[config.task].backbone_class.from_pretrained(name_or_path, dtype=dtype, **load_kwargs)
    tokens = common_tokens(corpus, processor, lexicon_size) if causal and config.can_have_lexicon else ()
    model, processor.can_pack = wrap(backbone, config, tokens)
    model.processor, model.origin = processor, Origin.of(model, name_or_path, hub)
    set_trained_spans(model, [])
    return model, processor


def wrap(backbone: Any, config: TimestampConfig, tokens: Any = ()) -> tuple[Any, bool]:
    """Completes `config` from the backbone, wraps it and checks the result. Also says whether examples can pack."""
    if type(backbone.config) not in TASKS[config.task].backbone_class._model_mapping:
        raise ValueError(
            f"No Auto class builds a {backbone.config.model_type}, so its checkpoint would not load again."
        )
    probe = Probe(backbone.eval(), config)
    config._attn_implementation = backbone.config._attn_implementation
    config.text_config, config.dtype = backbone.config, backbone.dtype
    config.embedding_size, config.embedding_scale = measure_input(backbone, config.encoding_dim)
    config.output_size, config.output_scale = measure_output(backbone, config.encoding_dim)
    config.plain_head = config.task == "text-generation" and has_plain_head(backbone)
    config.lexicon_size = len(tokens) if config.plain_head else 0
    config.rope_pairs, config.rope_layout = probe_rope(find_decoder(backbone))
    if config.generator in TURNING_GENERATORS and not config.rope_pairs:
        raise ValueError(
            f'The generator "{config.generator}" turns RoPE angles, and {backbone.config.model_type} has no RoPE that '
            'can be turned. Use "decay" or "jordan".'
        )
    if config.mode in ROTATION_MODES and not config.rope_pairs:
        raise ValueError(
            f'The mode "{config.mode}" turns RoPE angles, and {backbone.config.model_type} has no RoPE that can be '
            'turned. Use mode="embedding".'
        )
    model = TASKS[config.task](config, backbone).eval()
    if (encoding := model.time_channel.encoding) is not None and config.encoding == "fitted":
        # True cycles start louder than drift, so that what repeats is learned through them and carries on.
        encoding.periodic_norm.weight.data[: 2 * len(config.cycles_seconds)] = CYCLE_GAIN
    if (lexicon := model.time_channel.lexicon) is not None:
        lexicon.tokens.copy_(torch.as_tensor(tokens))
    return model, probe.check(model)

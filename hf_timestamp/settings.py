"""Each default, once. The flags and their help are made from this file, so it imports nothing slow."""

from collections.abc import Collection, Sequence
from dataclasses import Field, dataclass, field, fields
from typing import Any

# A checkpoint's code imports nothing from here, so it has its own copy of these choices. A test keeps the two equal.
MODES = ("ordinal", "embedding", "fixed_rotation", "rotation", "both")
ENCODINGS = ("fitted", "paper000", "paper002")
ANGLES = ("fitted", "paper003")
GENERATORS = ("rotation", "decay", "damped_rotation", "jordan")
DATE_ORDERS = ("dmy", "mdy", "ymd")
TIME_UNITS = ("year", "yyyymmdd", "spreadsheet", "s", "ms", "us", "ns")

DTYPES = ("float32", "bfloat16", "float16")

TEXT_PREFIX = "text_prefix"  # on the command line, `ordinal` with the date written
USUAL_ARMS = [*MODES, TEXT_PREFIX]
SAMPLINGS = ("consecutive", "single", "random", "log_uniform")
FILE_ENCODING = "utf-8"
CONTEXT_LENGTH = 512  # or the backbone's limit, if that is lower
CHAT_CONTEXT_LENGTH = 2048
# Unless the length of a run is given, chats and labels are repeated for this many steps, within this many epochs.
MIN_STEPS, MAX_EPOCHS = 150, 10
SAMPLED_TOKENS = 8192  # where the sampled softmax is used unasked
LORA_RANK = 16
LORA_LEARNING_RATE = 3e-4
# `train` holds out about this many tokens, and at most this share of the events.
SCORED_TOKENS = 25_000
SPLIT_FRACTION = 0.05

DATING_LEVEL = 0.8
DATING_TEMPERATURE = 1.4
CALIBRATION_PASSAGES = 100
RECEIPT_DATES = 9
GENERATION_TEMPERATURE = 0.7

# `TrainingArguments` whose stock defaults do not suit a pretrained model with a fresh time channel.
TRAINING_DEFAULTS = {
    "num_train_epochs": 1.0,
    "warmup_steps": 0.05,
    "logging_steps": 10,
    "logging_first_step": True,
    "save_total_limit": 2,
    "hub_private_repo": True,
    "ddp_find_unused_parameters": False,
}

# Where a command's `RunSettings` and `TrainingArguments` differ from those of `train`.
DEMO_SETTINGS = {"context_length": 128, "sampled_tokens": 4096, "heldout_fraction": 0.1}
DEMO_TRAINING = {"max_steps": 350, "save_steps": 100, "logging_steps": 25}
COMPARE_SETTINGS = {"heldout_fraction": SPLIT_FRACTION, "future_fraction": SPLIT_FRACTION, "max_eval_contexts": 200}
COMPARE_CLASSIFIED_EVENTS = 5000  # a classifier's `max_eval_contexts`
COMPARE_TRAINING = {"save_strategy": "no"}
COMPARE_SEEDS = (0, 1, 2)
PREFIX_FORMATS = ("Written in %Y.", "Written in %B %Y.", "%Y", "%B %Y", "%Y-%m-%d", "%a %Y-%m-%d %H:%M")


def _setting(default: Any, help: str, *, group: str, **metadata: Any) -> Any:
    """A field of `LoadSettings` or `RunSettings`.

    Args:
        default: Its default.
        help: The help of its flag.
        group: The flag's group in `--help`. Those of "conversion" are arguments of `add_timestamps`.
        metadata: `shown_default` for a default that needs words, `flag` or `argument` for another name on the command
            line or in `add_timestamps`, `research` for a flag that most users can leave alone, and the options of
            `add_argument`.
    """
    return field(default=default, metadata={"help": help, "group": group} | metadata)


@dataclass(frozen=True)
class LoadSettings:
    """How a command loads a model."""

    dtype: str | None = _setting(
        None,
        "the backbone's",
        group="loading",
        shown_default="bfloat16 for a frozen one on a GPU that has it; else float32 to train, or as it was saved",
        choices=DTYPES,
    )
    load_in_4bit: bool = _setting(
        False,
        "quantise the backbone with bitsandbytes; training then needs --lora",
        group="loading",
        action="store_true",
    )
    attn_implementation: str | None = _setting(
        None, "such as eager or flash_attention_2", group="loading", shown_default="sdpa", metavar="NAME"
    )


@dataclass(frozen=True)
class RunSettings(LoadSettings):
    """The settings of a training run that are not `TrainingArguments`. Each field's help says what it does."""

    mode: str = _setting("embedding", "where time enters", group="conversion", choices=(*MODES, TEXT_PREFIX))
    write_date: bool | str = _setting(
        False,
        "also write the date before each event: in a strftime format, or else as a sentence",
        group="conversion",
        nargs="?",
        const=True,
        metavar="FORMAT",
    )
    cycles: Sequence[Any] | None = _setting(
        None,
        "names (hour, day, year) or seconds",
        group="conversion",
        research=True,
        shown_default="search for them",
        nargs="*",
        metavar="PERIOD",
    )
    drift_turns: float | None = _setting(
        None,
        "turns of the fastest drift",
        group="conversion",
        research=True,
        shown_default="slower than the slowest cycle",
        type=float,
        metavar="N",
    )
    time_encoding: str = _setting(
        "fitted", "the embedding's form", group="conversion", research=True, argument="encoding", choices=ENCODINGS
    )
    lexicon_size: int = _setting(
        10_000, "tokens whose logits follow the time", group="conversion", research=True, type=int, metavar="N"
    )
    angles: str = _setting("fitted", "the angles' form", group="conversion", research=True, choices=ANGLES)
    generator: str | None = _setting(
        None, "add an encoding of elapsed time", group="conversion", research=True, choices=GENERATORS
    )
    time_scales: Sequence[Any] | None = _setting(
        None,
        "a generator's shortest and longest gap",
        group="conversion",
        research=True,
        shown_default="the corpus's",
        nargs=2,
        metavar="PERIOD",
    )
    unordered: bool = _setting(
        False,
        "place events by their times alone; the last reads the others",
        group="conversion",
        research=True,
        action="store_true",
    )
    min_source_count: int = _setting(
        3, 'rarer sources share the "unknown" entry', group="conversion", type=int, metavar="N"
    )

    lora_rank: int | None = _setting(
        None,
        f"train a LoRA adapter, of rank {LORA_RANK} unless one is given, and the time channel",
        group="training",
        flag="lora",
        nargs="?",
        const=LORA_RANK,
        type=int,
        metavar="RANK",
    )
    freeze_backbone: bool = _setting(False, "train the time channel alone", group="training", action="store_true")
    past: str | None = _setting(
        None,
        "when --model is a checkpoint: keep its predictions for the old range, or let them change",
        group="further",
        shown_default="keep, if every event is later than that range",
        choices=("keep", "change"),
    )
    update_rank: int = _setting(16, "that of an update that keeps the past", group="further", type=int, metavar="RANK")
    time_learning_rate: float = _setting(
        3e-3, "that of the time and source parameters", group="training", type=float, metavar="RATE"
    )
    angle_learning_rate: float = _setting(
        1e-4, "that of the learned RoPE angles", group="training", research=True, type=float, metavar="RATE"
    )
    time_dropout: float = _setting(
        0.1, "how often a time or a source is hidden", group="training", research=True, type=float, metavar="SHARE"
    )
    sampled_tokens: int | None = _setting(
        None,
        "train on a sample of the vocabulary; 0 for all of it",
        group="training",
        research=True,
        shown_default=f"{SAMPLED_TOKENS} for a small model on a CPU, else 0",
        type=int,
        metavar="N",
    )

    context_length: int | None = _setting(
        None,
        "the most tokens in a context",
        group="examples",
        shown_default=f"{CONTEXT_LENGTH}, {CHAT_CONTEXT_LENGTH} for chats, or the model's limit",
        type=int,
        metavar="N",
    )
    sampling: str = _setting(
        "consecutive", "which events share a context", group="examples", research=True, choices=SAMPLINGS
    )
    heldout_fraction: float | None = _setting(
        None,
        "the share in held-out spans",
        group="examples",
        shown_default=f"about {SCORED_TOKENS:,} tokens, at most {SPLIT_FRACTION}",
        type=float,
        metavar="SHARE",
    )
    future_fraction: float = _setting(0.0, "the newest share, kept back", group="examples", type=float, metavar="SHARE")
    max_eval_contexts: int | None = _setting(
        None,
        "contexts scored in each split",
        group="examples",
        shown_default=f"all, or {SCORED_TOKENS:,} tokens if a fraction is given",
        type=int,
        metavar="N",
    )

    # The names that the user set, even to their defaults. A model that is trained further must agree with those.
    given: Collection[str] = ()
    # Whether the user gave no length for the run, so that `MIN_STEPS` holds.
    chooses_epochs: bool = field(default=False, compare=False)

    @property
    def has_frozen_base(self) -> bool:
        """Whether the backbone's own weights stay as they are."""
        return self.lora_rank is not None or self.freeze_backbone

    def conversion_arguments(self) -> dict[str, Any]:
        """The arguments of `add_timestamps` that were given, or that differ from its defaults."""
        arguments = {}
        for setting in flag_fields():
            value = getattr(self, setting.name)
            if setting.metadata["group"] == "conversion" and (setting.name in self.given or value != setting.default):
                arguments[setting.metadata.get("argument", setting.name)] = value
        if self.mode == TEXT_PREFIX:
            arguments |= {"mode": "ordinal", "write_date": self.write_date or True}
        return arguments

    def to_dict(self) -> dict[str, Any]:
        """The value of each setting."""
        return {setting.name: getattr(self, setting.name) for setting in flag_fields()}


def flag_fields(settings: type[LoadSettings] = RunSettings) -> list[Field]:
    """The fields of these settings that have a flag."""
    return [setting for setting in fields(settings) if setting.metadata]

"""Every workaround for PEFT and TRL.

Each leans on a private name or a habit of that library, and tests/modeling/test_integrations.py fails when one changes.
PEFT is imported by name, since transformers would refuse to load a checkpoint's code without a package that it imports.
"""

import copy
import functools
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from huggingface_hub import ModelCard, ModelCardData
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from .checkpoint_files import ADAPTER_CONFIG, MODEL_WEIGHT_FILES, WeightsOrigin, find_files, hub_options, locate
from .placement import plain_view, whole_tensor
from .time_lexicon import widen

CHANNEL_MODULE = "time_channel"
OWN_BASE = "./base"  # in an adapter's folder, for weights that exist nowhere else
# PEFT keeps a free dict in adapter_config.json, as `auto_mapping`. Under this key, it says what the adapter fits.
FIT_KEY = "hf_timestamp"
# The arguments of `from_pretrained` that concern an adapter, and not the weights under it.
_ADAPTER_ARGUMENTS = (
    "config",
    "adapter_kwargs",
    "adapter_name",
    "revision",
    "code_revision",
    "subfolder",
    "name_or_path",
)
_WRAPPED_LAYER = re.compile(r"\.(base_layer|original_module)(?=\.)")
# PEFT rewrites these in any card that it finds, just before an adapter is saved.
_CARD_FOOTER = re.compile(r"\s*### Framework versions\s+(- PEFT \S+\s*)+\Z")
_CARD_FIELDS = ("base_model", "tags")


class PeftSupport(PreTrainedModel):
    """Makes any adapter of a model hold its time channel, so that the channel trains and is saved with the adapter."""

    origin: WeightsOrigin | None = None  # of the weights under any adapter

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "peft_config":  # PEFT's only word to a model that it has adapted
            add_channel_to_adapters(self, value)
            _place_offloaded_adapters(self, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name == "peft_config":  # merged or unloaded, so there is no adapter left to save
            self._hf_peft_config_loaded = False
            if getattr(self, "is_quantized", False):
                self.origin = None  # quantised weights are not sampled, so a merge would go unnoticed

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        for adapter_config in getattr(self, "peft_config", {}).values():  # PEFT says nothing of a second adapter
            _check_fit(self, adapter_config)
        super()._load_from_state_dict(*args, **kwargs)

    @property
    def saves_as_adapter(self) -> bool:
        """Whether `save_pretrained` writes an adapter, and not the whole model."""
        return self._hf_peft_config_loaded

    def enable_adapters(self) -> None:
        """As in transformers, which would leave off the time channel that `disable_adapters` turned off."""
        super().enable_adapters()
        for module in self.modules():
            if isinstance(module, import_module("peft.utils").ModulesToSaveWrapper):
                module.enable_adapters(enabled=True)


def add_channel_to_adapters(model: Any, adapter_configs: dict[str, Any]) -> None:
    """Puts the time channel into each adapter that PEFT has just injected."""
    for name in adapter_configs:
        _check_fit(model, adapter_configs[name])
        config = copy.copy(adapter_configs[name])  # the caller's may serve other models
        config.save_pretrained = _SaveWithBase(config, model)
        adapter_configs[name] = config
        saved_modules = config.modules_to_save or ()
        if CHANNEL_MODULE not in saved_modules and list(model.time_channel.parameters()):
            config.modules_to_save = [*saved_modules, CHANNEL_MODULE]
            import_module("peft.utils.other").set_additional_trainable_modules(model, config, {}, name)


def _place_offloaded_adapters(model: Any, adapter_configs: dict[str, Any]) -> None:
    """PEFT puts LoRA's weights with their layer's. For an offloaded layer that is on "meta", where they are lost."""
    for layer in model.modules():
        hook = getattr(getattr(layer, "base_layer", None), "_hf_hook", None)
        if hook is None or not hasattr(layer, "lora_A"):
            continue
        for name in layer.lora_A:
            if layer.lora_A[name].weight.is_meta:
                for factor in (layer.lora_A[name], layer.lora_B[name]):
                    factor.to_empty(device=hook.execution_device).reset_parameters()
                layer.reset_lora_parameters(name, adapter_configs[name].init_lora_weights)


@contextmanager
def keeping_placement(model: Any) -> Iterator[None]:
    """Hides the device map while PEFT loads an adapter, or it would spread the model afresh by a map of its own."""
    device_map = vars(model).pop("hf_device_map", None)
    yield
    if device_map is not None:
        model.hf_device_map = device_map


def active_channel(model: Any) -> Any:
    """The time channel that a call goes through, out of the copies that PEFT keeps."""
    channel = model.time_channel
    if not hasattr(channel, "modules_to_save"):
        return channel
    if channel.disable_adapters or not channel.active_adapters:
        return channel.original_module
    return channel.modules_to_save[channel.active_adapters[0]]


def require_channel_in_adapter(channel: Any) -> None:
    """Refuses an adapter that was added later without the channel, under which PEFT would use the untrained one."""
    if getattr(channel, "active_adapters", None) == []:
        raise ValueError('The active adapter lacks the time channel. Give it modules_to_save=["time_channel"].')


def without_peft_wrapper(model: Any) -> Any:
    """Our model inside a `PeftModel`, which passes on reads of its attributes but keeps writes to itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _base_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those that lie under any adapter, by the names that they had before PEFT wrapped their layers."""
    wrappers = tuple({f"{name[: found.start()]}." for name in weights if (found := _WRAPPED_LAYER.search(name))})
    kept = [name for name in weights if _WRAPPED_LAYER.search(name) or not name.startswith(wrappers)]
    return {_WRAPPED_LAYER.sub("", name): weights[name] for name in kept}


class _SaveWithBase:
    """A PEFT config's `save_pretrained`, which makes the adapter's folder its own base model.

    PEFT would name the stock backbone as the base, and loading would then give a model without time. The folder gets
    our config and code, and that config says which weights lie under the adapter.
    """

    def __init__(self, adapter_config: Any, model: Any) -> None:
        self.adapter_config = adapter_config
        self.model = model

    def __call__(self, folder: Any, auto_mapping_dict: dict[str, Any] | None = None, **kwargs: Any) -> None:
        if find_files(Path(folder), MODEL_WEIGHT_FILES):
            raise ValueError(f"{folder} holds a whole model, whose config an adapter would replace. Choose another.")
        config = copy.copy(self.model.config)
        config.adapter_base = self._locate_or_save_base(folder)
        model = plain_view(self.model)
        config.architectures = [type(model).__name__]

        adapter_config = copy.copy(self.adapter_config)
        adapter_config.base_model_name_or_path = os.path.abspath(folder)
        adapter_config.revision = None
        fit = {"channel": config.channel_settings(), "base": config.adapter_base}
        auto_mapping = (auto_mapping_dict or {}) | {FIT_KEY: fit}
        type(adapter_config).save_pretrained(adapter_config, folder, auto_mapping_dict=auto_mapping, **kwargs)
        model.save_description(folder, config)

    def _locate_or_save_base(self, folder: Any) -> dict[str, str]:
        """Where the weights under the adapter are. If they exist only in memory, they are saved beside it."""
        model, own_base = self.model, Path(folder, OWN_BASE)
        # While the adapter is merged, the weights in memory say nothing about those under it.
        is_merged = any(getattr(module, "merged_adapters", None) for module in model.modules())
        in_memory = {} if is_merged else _base_weights(dict(model.named_parameters()))
        if model.origin is not None and model.origin.still_gives(in_memory):
            if model.origin.place["name"] == os.path.abspath(own_base):
                return model.origin.pinned | {"name": OWN_BASE}
            return model.origin.pinned
        if getattr(model, "is_quantized", False):
            raise ValueError(
                "The quantised weights under this adapter are saved nowhere. Unload the adapter and save the model, "
                "or load a saved model before adding an adapter."
            )
        without_adapter = plain_view(model)
        without_adapter._hf_peft_config_loaded = False
        weights = _base_weights(model.state_dict())
        PreTrainedModel.save_pretrained(without_adapter, own_base, state_dict=weights, save_original_format=False)
        return {"name": OWN_BASE}


def adapter_config_at(folder: Path, location: str) -> dict[str, Any]:
    """The adapter_config.json of `folder`, for a copy at another `location`. An adapter names itself as its base."""
    return json.loads((folder / ADAPTER_CONFIG).read_bytes()) | {"base_model_name_or_path": location}


def _saved_fit(adapter_config: Any) -> dict[str, Any] | None:
    """The `channel` settings and the `base` of a saved adapter, or None for a new one."""
    if FIT_KEY in (adapter_config.auto_mapping or {}):
        return adapter_config.auto_mapping[FIT_KEY]
    if adapter_config.base_model_name_or_path and CHANNEL_MODULE in (adapter_config.modules_to_save or ()):
        with suppress(OSError):  # format 1 says it only in the config.json beside it, if that is still there
            saved, _ = PreTrainedConfig.get_config_dict(adapter_config.base_model_name_or_path)
            if saved.get("adapter_base"):
                return {"channel": saved, "base": saved["adapter_base"]}
    return None


def _check_fit(model: Any, adapter_config: Any) -> None:
    """Refuses a saved adapter whose time channel was built for other times, cycles or sources than this model's."""
    is_checked = isinstance(adapter_config.save_pretrained, _SaveWithBase)
    if is_checked or (fit := _saved_fit(adapter_config)) is None:
        return
    if changed := model.config.changed_channel_settings(fit["channel"]):
        raise ValueError(
            f"This adapter's time channel was made with another {', '.join(changed)} than this model's, so it would "
            "give wrong answers. Load the adapter by itself: AutoModelForCausalLM.from_pretrained(adapter)."
        )
    if model.origin is not None:
        model.origin.require_unchanged(fit["base"])


def _take_quantisation(config: Any, base_config: dict[str, Any], is_ours: bool) -> None:
    """Makes an adapter's config say how its base is stored, and not how that was quantised for training."""
    stored = [base_config, base_config["text_config"]] if is_ours else [{}, base_config]
    for part, saved in zip((config, config.text_config), stored, strict=True):
        vars(part).pop("quantization_config", None)
        if "quantization_config" in saved:
            part.quantization_config = saved["quantization_config"]


def load_adapter_base(model_class: Any, config: Any, adapter: str | os.PathLike, /, **kwargs: Any) -> Any:
    """The model that goes under an adapter.

    Args:
        model_class: One of our models.
        config: Our config from the adapter's folder.
        adapter: That folder, or its repository.
        kwargs: Those of the call to `from_pretrained`.
    """
    config = copy.deepcopy(config)
    base, config.adapter_base = config.adapter_base, None
    if base["name"] == OWN_BASE:
        base["name"] = os.path.abspath(Path(adapter, OWN_BASE))
    name = base["name"]
    if os.path.isabs(name) and not os.path.isdir(name):
        raise OSError(f"The adapter's base, {name}, is gone. Mend `adapter_base` in config.json.")
    options = {key: value for key, value in kwargs.items() if key not in _ADAPTER_ARGUMENTS}
    options |= {key: base[key] for key in ("revision", "subfolder") if key in base}

    base_config, _ = PreTrainedConfig.get_config_dict(name, **hub_options(options))
    is_ours = base_config.get("model_type") == config.model_type
    _take_quantisation(config, base_config, is_ours)
    if is_ours:
        # The sizes differ only where the adapter's channel has grown, and that replaces the base's.
        model = model_class.from_pretrained(name, config=config, ignore_mismatched_sizes=True, **options)
    else:
        options = {key: value for key, value in options.items() if key not in ("_from_auto", "trust_remote_code")}
        backbone = model_class.backbone_class.from_pretrained(name, config=config.text_config, **options)
        config.text_config = backbone.config
        model = model_class(config, backbone).eval()
        model.origin = WeightsOrigin.record(model, name, options)
    model.origin.require_unchanged(base)
    return model


def read_adapter_config(location: str | os.PathLike, **hub: Any) -> Any:
    """A saved adapter's PEFT config, without the place that it names as its base, since the folder may have moved."""
    config = import_module("peft").PeftConfig.from_pretrained(location, **hub)
    config.base_model_name_or_path = None
    return config


def load_with_adapter(model_class: Any, config: Any, name: Any, /, **kwargs: Any) -> tuple[Any, dict[str, list[str]]]:
    """`from_pretrained` for an adapter. Some releases of transformers skip the time channel in their `load_adapter`.

    Returns:
        The adapted model, and the adapter's missing and unexpected keys.
    """
    hub = hub_options(kwargs)
    location = str((kwargs.get("adapter_kwargs") or {}).get("_adapter_model_path", name))
    adapter_name = kwargs.get("adapter_name", "default")
    model = load_adapter_base(model_class, config, Path(location, hub.get("subfolder", "")), **kwargs)
    adapter_config = read_adapter_config(location, **hub)
    adapter_config.inference_mode = True
    peft_model = import_module("peft").PeftModel(model, adapter_config, adapter_name)  # it adapts `model` in place
    with keeping_placement(model):
        report = peft_model.load_adapter(location, adapter_name, **hub)
    model._hf_peft_config_loaded = True
    model.loaded_from = locate(location, kwargs)
    return model, report._asdict()


def card_without_peft_edits(card: ModelCard) -> tuple[dict[str, Any], str]:
    """A card's metadata and text, less the parts that PEFT writes into it."""
    metadata = card.data.to_dict()
    if metadata.get("library_name") == "peft":
        metadata = {name: value for name, value in metadata.items() if name not in _CARD_FIELDS}
    return metadata, _CARD_FOOTER.sub("", card.text)


def is_blank_peft_card(card: str) -> bool:
    """Whether this is the empty form that PEFT writes where it finds no card."""
    _, _, text = card.partition("\n---\n")
    if not _CARD_FOOTER.search(text):
        return False
    return _CARD_FOOTER.sub("", text).strip() == ModelCard.from_template(ModelCardData()).text.strip()


@contextmanager
def restoring_card(path: Path) -> Iterator[None]:
    """Puts a card back after a save, since PEFT rewrites the metadata of any that it finds."""
    content = path.read_bytes()
    yield
    path.write_bytes(content)


class TrlSupport(PreTrainedModel):
    """Keeps the lexicon in TRL's loss.

    TRL gives a model a `forward` of its own, which runs `base_model` and multiplies by the output head's weight.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _with_lexicon(value) if name == "forward" and _is_from_trl(value) else value)


def _is_from_trl(forward: Any) -> bool:
    """It goes by the module whose code runs, since TRL copies our own method's name and module onto its function."""
    return isinstance(forward, MethodType) and getattr(forward, "__globals__", {}).get("__name__", "").startswith(
        "trl."
    )


def _with_lexicon(forward: MethodType) -> MethodType:
    function = forward.__func__

    @functools.wraps(function)
    def forward_with_lexicon(model: Any, *args: Any, **kwargs: Any) -> Any:
        return function(_LexiconView(model) if model.config.lexicon_size else model, *args, **kwargs)

    return MethodType(forward_with_lexicon, forward.__self__)


class _LexiconView:
    """One call's view of a model, whose last hidden states and output head carry the lexicon as extra columns."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.head: Any = nn.Module()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def base_model(self, input_ids: Tensor | None = None, **kwargs: Any) -> Any:
        output, biases = self.model.run_decoder(kwargs | {"input_ids": input_ids})
        head = self.model.get_output_embeddings()
        weight = whole_tensor(head.weight)
        output["last_hidden_state"], blocks = widen(biases, output[0], weight)
        self.head.weight = torch.cat([weight, *blocks], dim=-1)
        self.head.bias = head.bias
        return output

    def get_output_embeddings(self) -> nn.Module:
        return self.head

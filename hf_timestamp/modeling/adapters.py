"""PEFT adapters that hold the time channel, and that load in one call."""

import copy
import os
import shutil
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_relative_import_files

from .adapter_base import OWN_BASE, Origin, base_weights, hub_options
from .cards import write_card
from .checkpoint_files import MODEL_WEIGHTS, matching

CHANNEL = "time_channel"
# PEFT keeps a free dict in adapter_config.json, as `auto_mapping`. Under this key, it says what the adapter fits.
FITS = "hf_timestamp"
_OF_THE_ADAPTER = ("config", "adapter_kwargs", "adapter_name", "revision", "code_revision", "subfolder", "name_or_path")


class _SaveWithBase:
    """A PEFT config's `save_pretrained`, which makes the adapter's folder its own base model.

    PEFT would name the stock backbone as the base, and loading would then give a model without time. The folder gets
    our config and code, and that config says which weights lie under the adapter.
    """

    def __init__(self, adapter_config: Any, model: Any) -> None:
        self.adapter_config, self.model = adapter_config, model

    def __call__(self, folder: Any, auto_mapping_dict: dict[str, Any] | None = None, **kwargs: Any) -> None:
        if os.path.isdir(folder) and matching(os.listdir(folder), MODEL_WEIGHTS):
            raise ValueError(f"{folder} holds a whole model, whose config an adapter would replace. Choose another.")
        adapter_config, config = copy.copy(self.adapter_config), copy.copy(self.model.config)
        config.adapter_base, config.architectures = self._base(folder), [type(self.model).__name__]
        adapter_config.base_model_name_or_path, adapter_config.revision = os.path.abspath(folder), None
        fits = {FITS: {"channel": config.channel_settings(), "base": config.adapter_base}}
        mapping = (auto_mapping_dict or {}) | fits
        type(adapter_config).save_pretrained(adapter_config, folder, auto_mapping_dict=mapping, **kwargs)
        config.save_pretrained(folder)
        for file in get_relative_import_files(Path(__file__).with_name("modeling_timestamp.py")):
            shutil.copyfile(file, Path(folder, Path(file).name))
        write_card(folder, config)

    def _base(self, folder: Any) -> dict[str, str]:
        """Where the weights under the adapter are. If they exist only in memory, they are saved beside it."""
        origin = self.model.origin
        if origin is not None and origin.still_holds(self.model):
            is_own_copy = origin.place["name"] == os.path.abspath(Path(folder, OWN_BASE))
            return origin.pinned | {"name": OWN_BASE} if is_own_copy else origin.pinned
        plain, weights = copy.copy(self.model), base_weights(self.model.state_dict())
        plain._hf_peft_config_loaded = False
        PreTrainedModel.save_pretrained(plain, Path(folder, OWN_BASE), state_dict=weights, save_original_format=False)
        return {"name": OWN_BASE}


def _what_fits(adapter_config: Any) -> dict[str, Any] | None:
    """The `channel` settings and the `base` of a saved adapter, or None for a new one."""
    if FITS in (adapter_config.auto_mapping or {}):
        return adapter_config.auto_mapping[FITS]
    if adapter_config.base_model_name_or_path and CHANNEL in (adapter_config.modules_to_save or ()):
        with suppress(OSError):  # format 1 says it only in the config.json beside it, if that is still there
            saved = PreTrainedConfig.get_config_dict(adapter_config.base_model_name_or_path)[0]
            if saved.get("adapter_base"):
                return {"channel": saved, "base": saved["adapter_base"]}
    return None


def check_fit(model: Any, adapter_config: Any) -> None:
    """Refuses a saved adapter whose time channel was built for other times, cycles or sources than this model's."""
    is_adopted = isinstance(adapter_config.save_pretrained, _SaveWithBase)
    if is_adopted or (fits := _what_fits(adapter_config)) is None:
        return
    if changed := model.config.differences(fits["channel"]):
        raise ValueError(
            f"This adapter's time channel was made with another {', '.join(changed)} than this model's, so it would "
            "give wrong answers. Load the adapter by itself: AutoModelForCausalLM.from_pretrained(adapter)."
        )
    if model.origin is not None:
        model.origin.require(fits["base"])


def adopt(model: Any, adapter_configs: dict[str, Any]) -> None:
    """Puts the time channel into each adapter that PEFT has just injected, so that it trains and is saved."""
    for name in adapter_configs:
        check_fit(model, adapter_configs[name])
        config = adapter_configs[name] = copy.copy(adapter_configs[name])  # the caller's may serve other models
        config.save_pretrained = _SaveWithBase(config, model)
        if CHANNEL not in (config.modules_to_save or ()) and list(model.time_channel.parameters()):
            config.modules_to_save = [*(config.modules_to_save or ()), CHANNEL]
            import_module("peft.utils.other").set_additional_trainable_modules(model, config, {}, name)


def active_channel(model: Any) -> Any:
    """The time channel that a call goes through, out of the copies that PEFT keeps."""
    channel = model.time_channel
    if not hasattr(channel, "modules_to_save"):
        return channel
    active = [] if channel.disable_adapters else channel.active_adapters
    return channel.modules_to_save[active[0]] if active else channel.original_module


def enable_saved_modules(model: Any) -> None:
    """transformers' `disable_adapters` turns off an adapter's time channel, and its `enable_adapters` forgets it."""
    for module in model.modules():
        if isinstance(module, import_module("peft.utils").ModulesToSaveWrapper):
            module.enable_adapters(enabled=True)


def load_base(model_class: Any, config: Any, adapter: str | os.PathLike, /, **kwargs: Any) -> Any:
    """The model that goes under the adapter that has this config, and that lies in the folder or repository."""
    config = copy.deepcopy(config)
    base, config.adapter_base = config.adapter_base, None
    if base["name"] == OWN_BASE:
        base["name"] = os.path.abspath(Path(adapter, OWN_BASE))
    place = {key: base[key] for key in ("revision", "subfolder") if key in base}
    options = {key: value for key, value in kwargs.items() if key not in _OF_THE_ADAPTER} | place
    if os.path.isabs(base["name"]) and not os.path.isdir(base["name"]):
        raise OSError(f"The adapter's base, {base['name']}, is gone. Mend `adapter_base` in config.json.")
    if PreTrainedConfig.get_config_dict(base["name"], **hub_options(options))[0].get("model_type") == config.model_type:
        # The sizes differ only where the adapter's channel has grown, and that replaces the base's.
        model = model_class.from_pretrained(base["name"], config=config, ignore_mismatched_sizes=True, **options)
    else:
        options = {key: value for key, value in options.items() if key not in ("_from_auto", "trust_remote_code")}
        backbone = model_class.backbone_class.from_pretrained(base["name"], config=config.text_config, **options)
        config.text_config = backbone.config
        model = model_class(config, backbone).eval()
        model.origin = Origin.of(model, base["name"], options)
    model.origin.require(base)
    return model


def load_adapter(model: Any, location: str, name: str, **hub: Any) -> dict[str, list[str]]:
    """Adapts `model` in place. Some releases of transformers skip the time channel in their own `load_adapter`."""
    peft = import_module("peft")
    config = peft.PeftConfig.from_pretrained(location, **hub)
    config.inference_mode, config.base_model_name_or_path = True, None  # the folder may have moved
    report = peft.PeftModel(model, config, name).load_adapter(location, name, **hub)
    model._hf_peft_config_loaded = True
    return report._asdict()

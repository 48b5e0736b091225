"""PEFT adapters that hold the time channel, and that load in one call."""

import copy
import os
import shutil
from importlib import import_module
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from transformers.dynamic_module_utils import get_relative_import_files

from .cards import write_card

CHANNEL = "time_channel"
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "token", "proxies", "revision", "subfolder")
_OF_THE_ADAPTER = ("config", "adapter_kwargs", "adapter_name", "revision", "code_revision", "subfolder", "name_or_path")


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those of `from_pretrained`'s options that say how to fetch a file."""
    return {key: options[key] for key in HUB_OPTIONS if options.get(key) is not None}


def weights_origin(name_or_path: Any, options: dict[str, Any]) -> dict[str, str]:
    """Where `from_pretrained` found a model's weights."""
    name = os.path.abspath(name_or_path) if os.path.isdir(name_or_path) else str(name_or_path)
    return {"name": name} | {key: str(options[key]) for key in ("revision", "subfolder") if options.get(key)}


class _SaveWithBase:
    """A PEFT config's `save_pretrained`, which makes the adapter's folder its own base model.

    PEFT would name the stock backbone as the base, and loading would then give a model without time. The folder gets
    our config and code, and that config says where the weights under the adapter are.
    """

    def __init__(self, adapter_config: Any, model: Any) -> None:
        self.adapter_config, self.config, self.origin = adapter_config, model.config, model.origin
        self.architecture = type(model).__name__

    def __call__(self, folder: Any, **kwargs: Any) -> None:
        adapter_config, config = copy.copy(self.adapter_config), copy.copy(self.config)
        adapter_config.base_model_name_or_path, adapter_config.revision = os.path.abspath(folder), None
        type(adapter_config).save_pretrained(adapter_config, folder, **kwargs)
        config.adapter_base, config.architectures = self.origin, [self.architecture]
        config.save_pretrained(folder)
        for file in get_relative_import_files(Path(__file__).with_name("modeling_timestamp.py")):
            shutil.copyfile(file, Path(folder, Path(file).name))
        write_card(folder, config)


def adopt(model: Any, adapter_configs: dict[str, Any]) -> None:
    """Puts the time channel into each adapter that PEFT has just injected, so that it trains and is saved."""
    for name in adapter_configs:
        config = adapter_configs[name] = copy.copy(adapter_configs[name])  # the caller's may serve other models
        config.save_pretrained = _SaveWithBase(config, model)
        if CHANNEL not in (config.modules_to_save or ()) and list(model.time_channel.parameters()):
            config.modules_to_save = [*(config.modules_to_save or ()), CHANNEL]
            import_module("peft.utils.other").set_additional_trainable_modules(model, config, {}, name)


def load_base(model_class: Any, config: Any, /, **kwargs: Any) -> Any:
    """The model that an adapter with this config goes on."""
    config = copy.deepcopy(config)
    origin, config.adapter_base = config.adapter_base, None
    place = {key: value for key, value in origin.items() if key != "name"}
    options = {key: value for key, value in kwargs.items() if key not in _OF_THE_ADAPTER} | place
    if os.path.isabs(origin["name"]) and not os.path.isdir(origin["name"]):
        raise OSError(f"The adapter's base, {origin['name']}, is gone. Mend `adapter_base` in config.json.")
    if (
        PreTrainedConfig.get_config_dict(origin["name"], **hub_options(options))[0].get("model_type")
        == config.model_type
    ):
        # The sizes differ only where the adapter's channel has grown, and that replaces the base's.
        return model_class.from_pretrained(origin["name"], config=config, ignore_mismatched_sizes=True, **options)
    options = {key: value for key, value in options.items() if key not in ("_from_auto", "trust_remote_code")}
    backbone = model_class.backbone_class.from_pretrained(origin["name"], config=config.text_config, **options)
    config.text_config = backbone.config
    model = model_class(config, backbone).eval()
    model.origin = origin
    return model


def load_adapter(model: Any, location: str, name: str, **hub: Any) -> dict[str, list[str]]:
    """Adapts `model` in place. Some releases of transformers skip the time channel in their own `load_adapter`."""
    peft = import_module("peft")
    config = peft.PeftConfig.from_pretrained(location, **hub)
    config.inference_mode = True
    report = peft.PeftModel(model, config, name).load_adapter(location, name, **hub)
    model._hf_peft_config_loaded = True
    return report._asdict()

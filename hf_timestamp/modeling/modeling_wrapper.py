"""What our models of text share: a backbone with a time channel, and how it loads, saves and pushes."""

import copy
import tempfile
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.dynamic_module_utils import custom_object_save

from .call_defaults import DEFAULTS, resolve_defaults, saved_reading
from .checkpoint_files import ADAPTER_CONFIG, WeightsOrigin, hub_options
from .configuration_timestamp import BIAS_GENERATORS, TimestampConfig
from .hooks import attach_time_channel, find_decoder
from .hub import upload_checkpoint, write_card
from .integrations import PeftSupport, load_with_adapter
from .pipeline_timestamp import PIPELINES
from .placement import input_device, is_sharded, plain_view, show_backbone_placement
from .private_push import PUSH_OPTIONS
from .processing_timestamp import TimestampProcessor
from .time_attention import use_key_bias
from .time_channel import TimeChannel, TimestampPreTrainedModel
from .update_hooks import attach_update_hooks


def class_reference(cls: type) -> str:
    """How a config names a class of the checkpoint's own code."""
    return f"{cls.__module__.rpartition('.')[2]}.{cls.__name__}"


def _custom_pipelines(task: str) -> dict[str, Any]:
    """The config's entries for the task's own pipeline, and for the one that takes the model without its head."""
    tasks = dict.fromkeys([task, "feature-extraction"]) if task in PIPELINES else {}
    return {name: {"impl": class_reference(PIPELINES[name][0]), "pt": [PIPELINES[name][1]]} for name in tasks}


class TimestampWrapper(PeftSupport, TimestampPreTrainedModel):
    """A model whose `base_model` is a backbone's decoder, with the time channel attached."""

    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True
    _keep_in_fp32_modules_strict = ["time_channel"]
    _no_split_modules = ["TimeChannel"]

    task: ClassVar[str]
    loaded_from: dict[str, str] | None = None  # the checkpoint or the adapter
    processor: TimestampProcessor | None = None  # the one that conversion made

    def __init__(self, config: TimestampConfig) -> None:
        super().__init__(config)
        config.task = self.task
        config.custom_pipelines = _custom_pipelines(self.task)
        config.auto_map = {
            "AutoConfig": class_reference(TimestampConfig),
            self._auto_class: class_reference(type(self)),
        }

    @property
    def backbone(self) -> Any:
        """The pretrained model that is wrapped."""
        return getattr(self, self.base_model_prefix)

    @property
    def time_channel(self) -> TimeChannel:
        """The module that holds every added parameter."""
        return self.base_model.time_channel

    @property
    def device(self) -> torch.device:
        """Where the inputs belong, even if the first weights are offloaded."""
        return input_device(self.base_model)

    def set_defaults(self, timestamp: Any = None, source: Any = None, processor: Any = None) -> Self:
        """Sets `default_timestamp` and `default_source`, which a save keeps. Returns the model itself.

        Args:
            timestamp: A time, "now" or "unknown". With None, a call must give its own again.
            source: A source's name.
            processor: By default, the one that the model was converted or saved with.
        """
        processor = processor or self.processor or self._saved_processor(token=None)
        checked = copy.copy(self.config)
        checked.default_timestamp, checked.default_source = timestamp, source
        resolve_defaults(checked, processor.sources, processor.time_defaults)
        self._take_defaults(checked)
        return self

    def _take_defaults(self, config: TimestampConfig) -> None:
        for module in self.modules():  # PEFT's copy of the channel has a config of its own
            if isinstance(module, TimestampPreTrainedModel):
                module.config.update({name: getattr(config, name) for name in (*DEFAULTS, "default_source_ids")})

    def _saved_processor(self, token: Any) -> TimestampProcessor:
        if self.loaded_from is None:
            raise ValueError("Give the model's `processor`, without which nobody could use it.")
        place = dict(self.loaded_from)
        return TimestampProcessor.from_pretrained(place.pop("name"), token=token, **place)

    def freeze_backbone(self) -> Self:
        """Leaves only the time channel trainable, and a classifier's head. Returns the model itself."""
        has_pretrained_head = self.get_output_embeddings() is not None
        frozen = self.backbone if has_pretrained_head else self.base_model
        frozen.requires_grad_(False)
        self.time_channel.requires_grad_(True)
        if not list(self.time_channel.parameters()):
            raise ValueError(f'The mode "{self.config.mode}" without sources has no parameters of its own to train.')
        return self

    def set_attn_implementation(self, *args: Any, **kwargs: Any) -> None:
        """As in transformers. With a generator that biases the keys, "sdpa" is the SDPA that carries that bias."""
        super().set_attn_implementation(*args, **kwargs)
        if self.config.generator in BIAS_GENERATORS:
            use_key_bias(self.base_model)

    def initialize_weights(self) -> None:
        # The backbone goes first: under our "custom code" flag, its modules without direct parameters are skipped.
        self.backbone.initialize_weights()
        super().initialize_weights()
        # Weights mapped from a file lie unaligned, where BLAS rounds differently, and a backbone magnifies that.
        for parameter in self.time_channel.parameters():
            parameter.data = parameter.data.clone()

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Loads a checkpoint, or an adapter with the weights under it.

        It takes the arguments of transformers, and `default_timestamp` and `default_source`, as in `set_defaults`.
        """
        name = pretrained_model_name_or_path
        given = {setting: kwargs.pop(setting) for setting in DEFAULTS if setting in kwargs}
        loaded = cls._load(name, *args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.config.update(given)
        if name is not None and any(getattr(model.config, setting) is not None for setting in DEFAULTS):
            reading = saved_reading(name, **hub_options(kwargs))
            resolve_defaults(model.config, reading.get("sources", []), reading.get("time_defaults"))
        model._take_defaults(model.config)
        return loaded

    @classmethod
    def _load(cls, name: Any, *args: Any, **kwargs: Any) -> Any:
        config = kwargs.get("config")
        if not isinstance(config, PreTrainedConfig):
            config = TimestampConfig.from_pretrained(config or name, **hub_options(kwargs))
        if config.adapter_base is not None:
            wants_report = kwargs.pop("output_loading_info", False)
            model, report = load_with_adapter(cls, config, name, **kwargs)
            return (model, report) if wants_report else model
        loaded = super().from_pretrained(name, *args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        attach_update_hooks(model.base_model, model.config)
        if name is not None:
            model.origin = WeightsOrigin.record(model, name, kwargs)
            model.loaded_from = model.origin.place
        return loaded

    def save_pretrained(self, save_directory: Any, is_main_process: bool = True, *args: Any, **kwargs: Any) -> None:
        """Saves the weights, the code and a card. The arguments are those of transformers."""
        if is_sharded(self):
            return plain_view(self).save_pretrained(save_directory, is_main_process, *args, **kwargs)
        should_push = kwargs.pop("push_to_hub", False)
        if not self.saves_as_adapter and Path(save_directory, ADAPTER_CONFIG).exists():
            raise ValueError(
                f"{save_directory} holds an adapter, which would load on top of this model. Choose another."
            )
        # The Trainer resumes by load_state_dict, and would skip any weight saved under its family's legacy name.
        kwargs.setdefault("save_original_format", False)
        super().save_pretrained(save_directory, is_main_process, *args, **kwargs)
        if is_main_process and not self.saves_as_adapter:
            write_card(save_directory, self.config)
        if is_main_process and should_push:
            push_options = {name: kwargs[name] for name in PUSH_OPTIONS if name in kwargs}
            self.push_to_hub(kwargs.get("repo_id", Path(save_directory).name), **push_options)

    def save_description(self, folder: Any, config: TimestampConfig) -> None:
        """Saves `config`, the code and a card, which an adapter's folder needs beside its weights."""
        config.save_pretrained(folder)
        custom_object_save(self, folder)
        write_card(folder, config)

    def push_to_hub(self, repo_id: str, processor: Any = None, max_shard_size: Any = "50GB", **options: Any) -> Any:
        """Uploads the weights, code, processor and card. A public repository needs `private=False`.

        Args:
            repo_id: The repository, such as "someone/my-model".
            processor: By default, the one that the model was converted or saved with.
            max_shard_size: As in `save_pretrained`.
            options: `private`, `token`, `revision`, `commit_message`, `commit_description` and `create_pr`.
        """
        processor = processor or self.processor or self._saved_processor(options.get("token"))
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder, max_shard_size=max_shard_size)
            processor.save_pretrained(folder)
            return upload_checkpoint(folder, repo_id, **options)


class BackboneWrapper(TimestampWrapper):
    """Holds a backbone whole, with its own head, since many families scale or cap their logits after that.

    Args:
        config: The model's config.
        backbone: A loaded model of `backbone_class`. By default, a new one is built from `config.text_config`.
    """

    base_model_prefix = "language_model"
    backbone_class: ClassVar[Any]

    def __init__(self, config: TimestampConfig, backbone: Any = None) -> None:
        super().__init__(config)
        config.text_config.name_or_path = ""  # it would put a local path into every checkpoint
        is_loaded = backbone is not None
        self._set_backbone(backbone if is_loaded else self.backbone_class.from_config(config.text_config))
        self._can_compile_fullgraph = self.backbone._can_compile_fullgraph
        attach_time_channel(self.base_model, config)
        self.post_init()
        if is_loaded:
            self.time_channel.to(self.device)
            show_backbone_placement(self)

    def _set_backbone(self, backbone: Any) -> None:
        self.language_model = backbone

    @property
    def base_model(self) -> Any:
        return find_decoder(self.backbone)

    def get_decoder(self) -> nn.Module:
        return self.base_model

    def get_input_embeddings(self) -> Any:
        return self.backbone.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.backbone.set_input_embeddings(value)

    def get_output_embeddings(self) -> Any:
        return self.backbone.get_output_embeddings()

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        self.backbone.set_output_embeddings(new_embeddings)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        return self.backbone.resize_token_embeddings(*args, **kwargs)

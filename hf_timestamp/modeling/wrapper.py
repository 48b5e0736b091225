"""What our models of text share: a backbone with a time channel, and how it loads, saves and pushes."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from torch import nn
from transformers import PreTrainedConfig

from .adapter_base import Origin, hub_options, locate
from .adapters import adopt, check_fit, enable_saved_modules, load_adapter, load_base
from .attaching import attach, find_decoder
from .cards import write_card
from .channel import TimeChannel, TimestampPreTrainedModel
from .checkpoint_files import ADAPTER_CONFIG
from .configuration_timestamp import TimestampConfig
from .hub import upload_checkpoint
from .processing_timestamp import TimestampProcessor

if TYPE_CHECKING:  # transformers copies a file into a checkpoint only if it reads an import of it
    from .modeling_heads import TimestampModel  # noqa: F401
    from .modeling_timestamp import TimestampForCausalLM  # noqa: F401
    from .pipeline_timestamp import TimestampPipeline  # noqa: F401

# Any checkpoint can be opened without its head, or under a new classifier.
_OTHER_HEADS = {
    "AutoModel": "modeling_heads.TimestampModel",
    "AutoModelForSequenceClassification": "modeling_heads.TimestampForSequenceClassification",
}


class TimestampWrapper(TimestampPreTrainedModel):
    """`base_model` is the backbone's decoder, with the time channel attached."""

    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True
    _keep_in_fp32_modules_strict = ["time_channel"]
    _no_split_modules = ["TimeChannel"]

    task: ClassVar[str]
    origin: Origin | None = None  # of the weights under any adapter
    loaded_from: dict[str, str] | None = None  # the checkpoint or the adapter
    processor: TimestampProcessor | None = None  # the one that conversion made

    def __init__(self, config: TimestampConfig) -> None:
        super().__init__(config)
        config.task, config.custom_pipelines = self.task, {}
        own = f"{type(self).__module__.rpartition('.')[2]}.{type(self).__name__}"
        config.auto_map = {"AutoConfig": "configuration_timestamp.TimestampConfig", self._auto_class: own}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "peft_config":  # PEFT's only word to a model that it has adapted
            adopt(self, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name == "peft_config":  # merged or unloaded, so there is no adapter left to save
            self._hf_peft_config_loaded = False

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        for adapter_config in getattr(self, "peft_config", {}).values():  # PEFT says nothing of a second adapter
            check_fit(self, adapter_config)
        super()._load_from_state_dict(*args, **kwargs)

    def enable_adapters(self) -> None:
        super().enable_adapters()
        enable_saved_modules(self)

    @property
    def backbone(self) -> Any:
        return getattr(self, self.base_model_prefix)

    @property
    def time_channel(self) -> TimeChannel:
        """The module that holds every added parameter."""
        return self.base_model.time_channel

    def freeze_backbone(self) -> Self:
        """Leaves only the time channel trainable, and a classifier's head."""
        (self.backbone if self.get_output_embeddings() is not None else self.base_model).requires_grad_(False)
        if not list(self.time_channel.requires_grad_(True).parameters()):
            raise ValueError(f'The mode "{self.config.mode}" without sources has no parameters of its own to train.')
        return self

    def initialize_weights(self) -> None:
        # The backbone goes first: under our "custom code" flag, its modules without direct parameters are skipped.
        self.backbone.initialize_weights()
        super().initialize_weights()
        # Weights mapped from a file lie unaligned, where BLAS rounds differently, and a backbone magnifies that.
        for parameter in self.time_channel.parameters():
            parameter.data = parameter.data.clone()

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Loads a checkpoint, or an adapter with the weights under it."""
        name, config = pretrained_model_name_or_path, kwargs.get("config")
        hub = hub_options(kwargs)
        if not isinstance(config, PreTrainedConfig):
            config = TimestampConfig.from_pretrained(config or name, **hub)
        if config.adapter_base is None:
            loaded = super().from_pretrained(name, *args, **kwargs)
            model = loaded[0] if isinstance(loaded, tuple) else loaded
            if name is not None:
                model.origin = Origin.of(model, name, kwargs)
                model.loaded_from = model.origin.place
            return loaded
        wants_report = kwargs.pop("output_loading_info", False)
        adapter = (kwargs.get("adapter_kwargs") or {}).get("_adapter_model_path", name)
        model = load_base(cls, config, Path(adapter, hub.get("subfolder", "")), **kwargs)
        report = load_adapter(model, str(adapter), kwargs.get("adapter_name", "default"), **hub)
        model.loaded_from = locate(adapter, kwargs)
        return (model, report) if wants_report else model

    def save_pretrained(self, save_directory: Any, is_main_process: bool = True, *args: Any, **kwargs: Any) -> None:
        pushes = kwargs.pop("push_to_hub", False)
        if not self._hf_peft_config_loaded and Path(save_directory, ADAPTER_CONFIG).exists():
            raise ValueError(
                f"{save_directory} holds an adapter, which would load on top of this model. Choose another."
            )
        # The Trainer resumes by load_state_dict, and would skip any weight saved under its family's legacy name.
        super().save_pretrained(save_directory, is_main_process, *args, **{"save_original_format": False, **kwargs})
        if is_main_process and not self._hf_peft_config_loaded:
            write_card(save_directory, self.config)
        if is_main_process and pushes:
            options = {key: kwargs[key] for key in ("private", "token", "commit_message", "create_pr") if key in kwargs}
            self.push_to_hub(kwargs.get("repo_id", Path(save_directory).name), **options)

    def push_to_hub(self, repo_id: str, processor: Any = None, max_shard_size: Any = "50GB", **options: Any) -> Any:
        """Uploads the weights, code, processor and card. A public repository needs `private=False`.

        Args:
            processor: By default, the one that the model was converted or saved with.
            options: `private`, `token`, `revision`, `commit_message`, `commit_description` and `create_pr`.
        """
        if (processor := processor or self.processor) is None:
            if self.loaded_from is None:
                raise ValueError("Give the model's `processor`, without which nobody could use it.")
            place = dict(self.loaded_from)
            processor = TimestampProcessor.from_pretrained(place.pop("name"), token=options.get("token"), **place)
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder, max_shard_size=max_shard_size)
            processor.save_pretrained(folder)
            return upload_checkpoint(folder, repo_id, **options)


class BackboneWrapper(TimestampWrapper):
    """Holds a backbone whole, with its own head, since many families scale or cap their logits after that."""

    base_model_prefix = "language_model"
    backbone_class: ClassVar[Any]

    def __init__(self, config: TimestampConfig, backbone: Any = None) -> None:
        super().__init__(config)
        config.auto_map = _OTHER_HEADS | config.auto_map
        config.text_config.name_or_path = ""  # it would put a local path into every checkpoint
        loaded = backbone is not None
        self._hold(backbone if loaded else self.backbone_class.from_config(config.text_config))
        self._can_compile_fullgraph = self.backbone._can_compile_fullgraph
        attach(self.base_model, config)
        self.post_init()
        if loaded:
            self.time_channel.to(self.get_input_embeddings().weight.device)

    def _hold(self, backbone: Any) -> None:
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

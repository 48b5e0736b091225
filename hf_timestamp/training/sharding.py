"""A `Trainer` whose FSDP2 keeps the time channel in float32, and saves whole models."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback

from ..modeling.placement import is_sharded
from ..modeling.time_channel import TimeChannel


def shard_time_channel(model: Any, **fsdp_options: Any) -> None:
    """Makes the time channel an FSDP2 unit of its own, in float32. Call it before the rest of the model is sharded.

    Under the model's bfloat16 policy, λ = 0.999 would round to 1.

    Args:
        model: A converted model.
        fsdp_options: Passed to `fully_shard`, such as its `mesh`.
    """
    # Some builds of torch have no distributed package.
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

    for channel in model.modules():
        if isinstance(channel, TimeChannel) and not is_sharded(channel):
            fully_shard(channel, mp_policy=MixedPrecisionPolicy(param_dtype=torch.float32), **fsdp_options)
            register_fsdp_forward_method(channel, "readings")


class _StartSharded(TrainerCallback):
    """Finishes the start once the model's shards are on their devices. Before that, it is whole on a CPU."""

    start: Callable[[Any], None] | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        if self.start is not None:
            self.start(model)


class ShardingTrainer(Trainer):
    """Without FSDP2, it is the stock Trainer."""

    _sharded_groups: Sequence[tuple[int, list[Tensor]]] = ()

    def _shard_channel(self) -> None:
        self._sharded_start = _StartSharded()
        if not self.accelerator.is_fsdp2:
            return
        self.add_callback(self._sharded_start)
        mesh = self.accelerator.torch_device_mesh
        if mesh is not None:
            mesh = mesh[tuple(self.accelerator.parallelism_config.fsdp_dim_names)]
        shard_time_channel(self.model, mesh=mesh, offload_policy=self.accelerator.state.fsdp_plugin.cpu_offload)

    def _finish_start(self, start: Callable[[Any], None] | None) -> None:
        """Calls what `count_texts` returned: now, or under FSDP2 as soon as the model can run."""
        if self.accelerator.is_fsdp2:
            self._sharded_start.start = start
        elif start is not None:
            with self.accelerator.autocast():
                start(self.model)

    def _note_sharded_groups(self, optimizer: Any) -> None:
        self._sharded_groups = [
            (number, list(group["params"]))
            for number, group in enumerate(optimizer.param_groups)
            if all(hasattr(weight, "to_local") for weight in group["params"])
        ]

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        # Accelerate has just matched the optimiser's weights to FSDP2's by address. The channel was sharded before
        # that, and all its empty shards, such as λ's in every process but the first, have one address.
        for number, weights in self._sharded_groups:
            self.optimizer.param_groups[number]["params"] = weights
        return super().create_scheduler(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not self.accelerator.is_fsdp2:
            return super().save_model(output_dir, _internal_call)
        # With a sharded state dict, the stock Trainer would save no model at all.
        state_dict = self.accelerator.get_state_dict(self.model)
        if self.args.should_save:
            self._save(output_dir, state_dict=state_dict)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub("Model save")

"""The transformers `Trainer`, with what a time channel needs."""

import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import ProgressCallback, TrainerCallback, default_data_collator
from transformers.trainer_utils import has_length

from ..data.collator import collator_for
from ..modeling.cards import is_replaceable
from .loss import has_linear_head, head_loss
from .publishing import PushingTrainer
from .records import read_record, saving_to
from .sharding import shard_time_channel
from .trained_times import set_trained_spans, spans_of, trained_spans
from .vocabulary import Sampling, default_sample

TIME_LEARNING_RATE = 3e-3
# Most of the lexicon's tokens come up in few batches, so they take long steps. Adam's epsilon is about the gradient of
# one occurrence, or a token that never came would fall as fast as one that came rises.
LEXICON_RATE_FACTOR, LEXICON_EPSILON = 20, 3e-4
SMALL_STEP_TOKENS = 1536  # in a step of fewer, one occurrence weighs more, and epsilon grows with it


class _SetEpoch(TrainerCallback):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.dataset.set_epoch(int(state.epoch or 0))


def saved_step(checkpoint: str | os.PathLike) -> int | None:
    """The step of a whole checkpoint, or None if its saving was cut short. The state file is written last."""
    try:
        return json.loads(Path(checkpoint, "trainer_state.json").read_text(encoding="utf-8"))["global_step"]
    except (OSError, ValueError):
        return None


def last_whole_checkpoint(folder: str | os.PathLike) -> str | None:
    steps = {str(path): saved_step(path) for path in Path(folder).glob("checkpoint-*")}
    whole = {path: step for path, step in steps.items() if step is not None}
    return max(whole, key=whole.__getitem__, default=None)


class TimestampTrainer(PushingTrainer):
    """Gives the time channel its own learning rate and no weight decay, and logs λ and the gate's balance.

    It stops on a non-finite loss, and resumes from the last checkpoint that was saved whole. With a processor as
    `processing_class`, the collator defaults to the one for the model's task.

    It records in the config which times the model has been trained on, and that those of `eval_dataset` were kept out.

    Args:
        sampled_tokens: If not 0, a training softmax covers its example's own tokens and a sample of this many others.
            None samples where that saves most of the time, as the commands do. Evaluation never samples.
    """

    model: Any
    data_collator: Any

    def __init__(
        self, *args: Any, time_learning_rate: float = TIME_LEARNING_RATE, sampled_tokens: int | None = 0, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        if self.data_collator is default_data_collator and hasattr(self.processing_class, "can_pack"):
            self.data_collator = collator_for(self.model.config.task, self.processing_class)
        if self.is_fsdp_enabled and self.accelerator.is_fsdp2:
            mesh, plan = self.accelerator.torch_device_mesh, self.accelerator.parallelism_config
            offload = self.accelerator.state.fsdp_plugin.cpu_offload
            shard_time_channel(self.model, mesh=mesh and mesh[tuple(plan.fsdp_dim_names)], offload_policy=offload)
        if self.args.use_liger_kernel:
            raise ValueError("Liger's kernels give RoPE angles no gradient. Leave use_liger_kernel off.")
        if self.args.label_smoothing_factor:
            raise ValueError("The Trainer's label smoothing would not shift this model's labels. Leave it at 0.")
        if sampled_tokens is None:
            sampled_tokens = default_sample(self.model) if self._fuses_head() and self.args.device.type == "cpu" else 0
        if sampled_tokens < 0 or (sampled_tokens and not self._fuses_head()):
            raise ValueError(
                f"sampled_tokens is {sampled_tokens}. It must not be negative, and it needs a causal model whose "
                "logits come from one linear layer, without FSDP or DeepSpeed."
            )
        self.time_learning_rate, self.sampled_tokens = time_learning_rate, sampled_tokens
        if hasattr(self.train_dataset, "set_epoch"):
            self.add_callback(_SetEpoch(self.train_dataset))

    def _fuses_head(self) -> bool:
        """Whether the loss can be taken from the hidden states, with no logits built."""
        spread = self.is_fsdp_enabled or self.is_deepspeed_enabled or self.is_model_parallel or self.args.n_gpu > 1
        own_loss = self.compute_loss_func or getattr(self.model.config.get_text_config(), "output_router_logits", False)
        return has_linear_head(self.model) and not spread and not own_loss

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if not return_outputs and "labels" in inputs and "shift_labels" not in inputs and self._fuses_head():
            sampling = None
            if self.sampled_tokens and model.training:
                seed = hash((self.args.seed, self.state.global_step))
                sampling = Sampling(self.sampled_tokens, seed, inputs.get("position_ids"))

            def mean_loss(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
                count = (labels[:, 1:] != -100).sum() if num_items_in_batch is None else num_items_in_batch
                return head_loss(hidden, weight, bias, labels, sampling) / count

            inputs = {**inputs, "head_loss": mean_loss}
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def _lexicon_epsilon(self) -> float:
        data = self.train_dataset
        if not has_length(data) or not len(data) or "input_ids" not in data[0]:
            return LEXICON_EPSILON
        length = np.mean([np.size(data[int(n)]["input_ids"]) for n in np.linspace(0, len(data) - 1, 200)])
        examples = self.args.train_batch_size * self.args.gradient_accumulation_steps * self.args.world_size
        return LEXICON_EPSILON * max(1.0, SMALL_STEP_TOKENS / float(length * examples))

    def create_optimizer(self, model: Any = None) -> Any:
        if self.optimizer is None:
            optimizer = super().create_optimizer(model)
            named = (self.model if model is None else model).named_parameters()
            timed = {p: ".lexicon." in name for name, p in named if "time_channel." in name and p.requires_grad}
            for group in optimizer.param_groups:
                group["params"] = [p for p in group["params"] if p not in timed]
            lexicon = {"lr": LEXICON_RATE_FACTOR * min(self.time_learning_rate, TIME_LEARNING_RATE)}
            lexicon |= {"eps": self._lexicon_epsilon()} if isinstance(optimizer.defaults.get("eps"), float) else {}
            for in_lexicon, settings in enumerate([{"lr": self.time_learning_rate}, lexicon]):
                if params := [p for p in timed if timed[p] == in_lexicon]:
                    optimizer.add_param_group({"params": params, "weight_decay": 0.0} | settings)
        return self.optimizer

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = last_whole_checkpoint(str(self.args.output_dir))
        spans = [*trained_spans(self.model), *spans_of(self.train_dataset, self.eval_dataset)]
        if resume_from_checkpoint and (saved := read_record(Path(resume_from_checkpoint, "config.json"))):
            if changed := self.model.config.differences(saved):
                raise ValueError(
                    f"{resume_from_checkpoint} was made with another {', '.join(changed)} than this model, so its "
                    "weights do not fit. Resume with the corpus and the settings of its own run."
                )
            spans += saved.get("trained_spans_us") or []
        set_trained_spans(self.model, spans)
        try:
            output = super().train(resume_from_checkpoint, *args, **kwargs)
        except Exception:
            for callback in self.callback_handler.callbacks:
                if isinstance(callback, ProgressCallback) and callback.training_bar is not None:
                    callback.training_bar.close()  # or the error would land on the bar's line
            raise
        set_trained_spans(self.model, spans)
        return output

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self.state.global_step >= self.state.max_steps:  # resumed at the very end; the stock loop would step again
            self.control.should_training_stop = True
        else:
            super()._run_epoch(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        if not self.accelerator.reduce(loss).isfinite():  # reduced, so that every process stops
            self._stop(f"The loss is not finite ({loss.item()}) at step {self.state.global_step + 1}")
        return loss

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        shards = (p.to_local() if hasattr(p, "to_local") else p for p in self.model.parameters())
        faults = torch.tensor(sum(not shard.isfinite().all() for shard in shards), device=self.args.device)
        if self.accelerator.reduce(faults) if self.is_fsdp_enabled else faults:
            self._stop(f"The weights are not finite after step {self.state.global_step}")
        super().save_model(output_dir, _internal_call)

    def _save(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        card = Path(output_dir or str(self.args.output_dir), "README.md")
        own_card = card.read_bytes() if self.args.should_save and not is_replaceable(card) else None
        with saving_to(card.parent):
            super()._save(output_dir, *args, **kwargs)
        if own_card is not None:  # PEFT rewrites the metadata of any card that it finds
            card.write_bytes(own_card)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        set_trained_spans(self.model, self.model.config.trained_spans_us)
        super()._save_checkpoint(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with saving_to(output_dir):
            super()._save_optimizer_and_scheduler(output_dir)

    def _clip_grad_norm(self, model: Any) -> Any:
        if self.is_fsdp_enabled and not self.accelerator.is_fsdp2:  # the first FSDP can clip only all its parameters
            return super()._clip_grad_norm(model)
        # The gradient of a generator's rate, or of a frequency in the papers' banks, can be 1e13. Counted in the norm,
        # it would scale all others to 0. The lexicon's must keep its size, to which its epsilon is set.
        parts = "lexicon|generator" + ("" if self.model.config.encoding == "fitted" else "|bank")
        others = [p for name, p in model.named_parameters() if not re.search(rf"time_channel.*\.({parts})\.", name)]
        return self.accelerator.clip_grad_norm_(others, self.args.max_grad_norm)

    def _stop(self, problem: str) -> None:
        raise FloatingPointError(
            f"{problem}, so training has stopped; earlier checkpoints are kept. Lower --learning-rate or "
            "--time-learning-rate, and prefer bf16 to fp16."
        )

    def _save_rng_state(self, output_dir: str) -> None:
        with saving_to(output_dir):
            super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()  # the state file, which marks the checkpoint as whole, comes next

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs |= self.model.time_channel.readings()
        super().log(logs, start_time)

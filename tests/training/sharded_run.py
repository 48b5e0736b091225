"""Run by test_distributed.py in two processes: trains under DDP and under FSDP2, and says what each really was."""

import sys
import time
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import torch
from accelerate import FullyShardedDataParallelPlugin, PartialState
from accelerate.utils import gather_object
from accelerate.utils.fsdp_utils import fsdp2_prepare_model
from helpers import add_timestamps_with_weights, posts
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from transformers import TrainingArguments

from hf_timestamp import TimelineDataset, TimestampCollator, TimestampTrainer, load_corpus, shard_time_channel
from hf_timestamp.training.processes import first_process_first


def start(backbone):
    corpus = load_corpus(posts(), source="author")
    model, processor = add_timestamps_with_weights(backbone, "both", corpus=corpus)
    return model.train(), processor, TimelineDataset(corpus, processor, 32)


def with_trainer(backbone, folder, processes):
    model, processor, contexts = start(backbone)
    settings = {"use_cpu": True, "max_steps": 3, "save_strategy": "no", "ddp_find_unused_parameters": False}
    args = TrainingArguments(folder, per_device_train_batch_size=8 // processes, logging_steps=1, **settings)
    trainer = TimestampTrainer(model=model, args=args, train_dataset=contexts, processing_class=processor)
    loss = trainer.train().training_loss
    return type(trainer.model_wrapped).__name__, loss, model.time_channel.state_dict()


def by_hand(model, processor, contexts, rank=0, processes=1):
    """Three steps of four examples, and the weights after them."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(3):
        batch = TimestampCollator(processor)([contexts[n] for n in range(4 * step + rank, 4 * step + 4, processes)])
        (model(**batch, num_items_in_batch=100).loss * processes).backward()
        optimizer.step()
        optimizer.zero_grad()
    readings = model.time_channel.readings()
    return readings, {n: w.full_tensor() if processes > 1 else w for n, w in model.named_parameters()}


def sharded(backbone, dtype):
    """Through Accelerate's own preparation, with a stand-in for the Accelerator, which picks FSDP only on a GPU."""
    model, processor, contexts = start(backbone)
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp_shard_cp",))
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", mixed_precision_policy=MixedPrecisionPolicy(dtype)
    )
    accelerator = SimpleNamespace(
        state=SimpleNamespace(fsdp_plugin=plugin),
        torch_device_mesh=mesh,
        parallelism_config=SimpleNamespace(fsdp_dim_names=["dp_shard_cp"]),
        mixed_precision="no",
        device=torch.device("cpu"),
    )
    shard_time_channel(model, mesh=mesh)
    return fsdp2_prepare_model(accelerator, model), processor, contexts


def prepare_slowly(folder):
    """Whether each process finds what the first made, which took longer than the processes' usual timeout."""
    args = TrainingArguments(folder, use_cpu=True)
    torch.distributed.barrier()
    torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=0.5))
    with first_process_first(args):
        if args.process_index == 0:
            time.sleep(2)
            Path(folder, "cache").touch()
        found = Path(folder, "cache").exists()
    torch.distributed.distributed_c10d._set_pg_timeout(timedelta(minutes=5))
    return gather_object([found])


if __name__ == "__main__":
    backbone, folder = sys.argv[1:]
    results = {"ddp": with_trainer(backbone, folder, 2), "processes": torch.distributed.get_world_size()}
    results["prepared"] = prepare_slowly(folder)
    rank = PartialState().process_index
    model, *rest = sharded(backbone, torch.float32)
    results["fsdp2"] = by_hand(model, *rest, rank, 2)
    results["units"] = [type(module).__name__ for module in model.modules() if isinstance(module, FSDPModule)]
    results["shard"] = len(model.get_input_embeddings().weight.to_local())
    model, *rest = sharded(backbone, torch.bfloat16)
    results["dtypes"] = dtypes = {}
    for name, module in (("angles", model.time_channel.angles.head), ("head", model.get_output_embeddings())):
        module.register_forward_hook(lambda module, args, output, name=name: dtypes.update({name: output.dtype}))
    by_hand(model, *rest, rank, 2)
    if rank == 0:
        torch.save(results, f"{folder}/results.pt")
    torch.distributed.destroy_process_group()

"""Runs commands one after another in each of two processes, where FSDP works on a CPU.

Each argument is a JSON list of a command's arguments. A run whose name ends in "killed" is killed as it saves step 4.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState

from hf_timestamp import TimestampTrainer
from hf_timestamp.cli.main import main

set_up = AcceleratorState.__init__
save = TimestampTrainer._save_optimizer_and_scheduler


def set_up_fsdp_on_a_cpu(state, *args, fsdp_plugin=None, **kwargs):
    set_up(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin is not None:
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = fsdp_plugin
        if state.mixed_precision != "no":
            fsdp_plugin.set_mixed_precision(state.mixed_precision)


def save_and_report(trainer, folder):
    save(trainer, folder)
    Path(f"{trainer.args.output_dir}.class").write_text(type(trainer.model_wrapped).__name__)
    if str(trainer.args.run_name).endswith("killed") and trainer.state.global_step == 4:
        torch.distributed.barrier()
        os.kill(os.getpid(), signal.SIGKILL)


AcceleratorState.__init__ = set_up_fsdp_on_a_cpu
TimestampTrainer._save_optimizer_and_scheduler = save_and_report
for command in sys.argv[1:]:
    main(json.loads(command))
torch.distributed.destroy_process_group()

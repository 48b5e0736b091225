"""`hf-timestamp train` that SIGKILLs itself part-way through writing one file of checkpoint-9."""

import os
import signal
import sys

from hf_timestamp import TimestampTrainer
from hf_timestamp.cli.main import main

save = TimestampTrainer._save_optimizer_and_scheduler


def save_half_and_die(self, folder):
    save(self, folder)
    if self.state.global_step == 9:
        os.truncate(f"{folder}/optimizer.pt", 100)
        os.kill(os.getpid(), signal.SIGKILL)


TimestampTrainer._save_optimizer_and_scheduler = save_half_and_die
main(sys.argv[1:])

"""The `hf-timestamp` command."""

import logging
import os
import sys
import warnings
from importlib import import_module

from .options import build_parser

TRAINING_COMMANDS = ("demo", "train", "compare")


def main(argv: list[str] | None = None) -> None:
    """Runs the command in `argv`, by default the process's own. Each command is the `run` of its own module."""
    parser = build_parser()
    options, rest = parser.parse_known_args(argv)
    if rest and options.command not in TRAINING_COMMANDS:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.training_flags = rest
    # Read when torch loads. Without huge pages, a CPU spends much of each step faulting in large tensors' memory.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

    logger = logging.getLogger("hf_timestamp")
    handler = logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        command = import_module(f".{options.command}", __package__)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *place, **more: logger.warning(message)  # without its line of code
            command.run(options)
    except (ValueError, OSError, FloatingPointError) as error:
        print(f"hf-timestamp: error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    finally:
        logger.removeHandler(handler)

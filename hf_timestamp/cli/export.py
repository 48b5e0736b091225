"""`hf-timestamp export`."""

from argparse import Namespace

from ..training.export import export_checkpoint
from ..training.loading import best_device, loading_options
from .common import load_settings, time_format


def run(options: Namespace) -> None:
    settings = load_settings(options)
    exports = export_checkpoint(
        options.checkpoint or options.model,
        options.output_dir,
        options.time,
        options.source,
        **time_format(options),
        **loading_options(settings, best_device(), settings.dtype),
    )
    for export in exports:
        print(
            f"{export.folder}: its KL divergence from the model is {export.divergence:.4f} nats a token "
            f"({export.unfolded_divergence:.4f} with no time folded in)."
        )

"""The forecasting and trust transformers for numeric data: their tables, samples and predictions.

The networks themselves are in `modeling`, so that their checkpoints carry their code too.
"""

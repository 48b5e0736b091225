"""The experiments behind the figures in docs/. scripts/reproduce.py runs them."""

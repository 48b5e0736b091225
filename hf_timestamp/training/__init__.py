"""Conversion, fine-tuning and evaluation."""

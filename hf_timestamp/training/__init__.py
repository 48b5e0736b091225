"""Training, scoring and comparing converted models."""

"""Reading a trained model."""

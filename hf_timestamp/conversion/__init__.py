"""From a pretrained model and a corpus to a model with a time channel."""

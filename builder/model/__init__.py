"""From a model's source to a verified model folder. Only worker processes import torch."""

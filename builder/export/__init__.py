"""From a loaded model to a verified model folder. Only worker processes import torch."""

"""From a model folder to a container image that passed its smoke test."""

"""Checkpoints as trainers save them: what kind a file is, reading it safely, fitting it to a model."""

"""Measurement: how fast a model runs in each format, and what a running server sustains."""

"""Runs in the image: the model folder, its self-check and the HTTP server."""

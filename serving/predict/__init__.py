"""The `predict` command's work, for the builder's CLI and the image alike."""

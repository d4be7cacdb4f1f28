"""Turn a PyTorch vision model into a verified CUDA image."""

__version__ = "0.1.0"

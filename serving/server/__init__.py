"""The inference server: its lifecycle, queue, batcher and transports."""

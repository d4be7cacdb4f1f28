"""The server's core: queue, memory budget, batcher, metrics and lifecycle. Each transport is a subfolder."""

"""Pillow's pool of memory, for a process that prepares many pictures."""

import os

from PIL.Image import core  # type: ignore[attr-defined]

# Holds a 12-megapixel photograph. The pool resizes a block to fit, so small ones are reused best.
# The server's `WORKER_BYTES` counts it.
_POOL_BYTES = 64 << 20
_BLOCK_BYTES = 1 << 20


def reuse_memory() -> None:
    """Without it, a third of the time for a large JPEG goes to the kernel, which maps fresh pages for it."""
    if not os.environ.keys() & {"PILLOW_BLOCK_SIZE", "PILLOW_BLOCKS_MAX"}:  # Pillow has read those itself
        core.set_block_size(_BLOCK_BYTES)
        core.set_blocks_max(_POOL_BYTES // _BLOCK_BYTES)

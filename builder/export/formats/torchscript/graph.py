"""Reading a TorchScript graph."""

from collections.abc import Iterator
from typing import Any


def nodes_of(graph: Any) -> Iterator[Any]:
    """Also those in branches and loops. A node does not keep its graph alive, so the caller must."""
    for node in graph.nodes():
        yield node
        for block in node.blocks():
            yield from nodes_of(block)

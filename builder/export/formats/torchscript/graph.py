"""Reading a TorchScript graph."""

from collections.abc import Iterator
from typing import Any


def nodes_of(module: Any) -> list[Any]:
    """Every node that `forward` can reach."""
    graph = module.inlined_graph
    return _Nodes(graph)


class _Nodes(list[Any]):
    """Holds on to the graph: its nodes do not keep it alive."""

    def __init__(self, graph: Any) -> None:
        super().__init__(_walk(graph))
        self._graph = graph


def _walk(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _walk(inner)

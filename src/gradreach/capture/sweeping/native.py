"""Autograd's own backward pass between two edges. It is quick, but carries no exponent."""

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradreach.capture.graph import Edge, Graph


def is_native(graph: Graph, last: Edge, first: Edge) -> bool:
    """Whether that pass would run none of the user's code, and in a format with a wide range."""
    formats = {graph.slot(last).dtype, graph.slot(first).dtype}
    return formats <= {torch.float32, torch.float64} and not any(
        node.is_custom or node.hooks for node in graph.nodes[first[0] : last[0] + 1]
    )


def pull(graph: Graph, last: Edge, first: Edge, error: Tensor) -> Tensor:
    start, end = (GradientEdge(graph.nodes[index].raw, slot) for index, slot in (last, first))
    error = error.to(graph.slot(last).dtype)
    return torch.autograd.grad([start], [end], [error], retain_graph=True)[0]

"""Gives equal bounds checks one message, so that the kernels of repeated layers stay equal and are compiled once.

A message names its node. Checks of the same indices against the same bounds fail together, so the first one's will do.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ostinato._compiler.context import Context
from ostinato._ir.kernel_graph import KernelGraph, KernelNode
from ostinato._ir.scalar import Checked, Expr
from ostinato._symbolic.term import Term, transform


def share_checks(graph: KernelGraph, context: Context) -> KernelGraph:
    def shared(nodes: Sequence[KernelNode]) -> list[KernelNode]:
        firsts: dict[tuple[Expr, Expr], Checked] = {}

        def first(term: Term) -> Term:
            return firsts.setdefault((term.value, term.valid), term) if isinstance(term, Checked) else term

        kernels = (transform(node.kernel, first) if node.kernel.can_fault else node.kernel for node in nodes)
        return [node if kernel is node.kernel else replace(node, kernel=kernel) for node, kernel in zip(nodes, kernels)]

    return graph.map_nodes(shared)

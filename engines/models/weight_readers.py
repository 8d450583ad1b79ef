"""Finds the layers whose parent computes with their weight itself, by reading the parent's source.

A trace cannot find them all. Mamba's mixer passes `out_proj.weight` to a fused kernel that runs only on a GPU, and
calls `out_proj` everywhere else.
"""

import ast
import functools
import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

_INSPECTING_FUNCTIONS = ("isinstance", "hasattr", "getattr", "type")


def bypassed_children(parent: nn.Module) -> dict[str, nn.Module]:
    """Return the children whose `weight` a forward method of `parent` multiplies by, or passes to a function."""
    cls: type = type(parent)
    names = _bypassed_names(cls)
    return {name: child for name, child in parent.named_children() if name in names}


@functools.cache
def _bypassed_names(cls: type) -> frozenset[str]:
    methods = (getattr(cls, name) for name in dir(cls) if name.endswith("forward"))
    names = set()
    for operand in (operand for method in methods for operand in _operands(method)):
        match operand:
            case ast.Attribute(attr="weight", value=ast.Attribute(attr=name, value=ast.Name(id="self"))):
                names.add(name)
    return frozenset(names)


def _operands(method: Any) -> Iterator[ast.expr]:
    """Yield the arguments of a method's calls, and the operands of its `@`. Nothing if it has no source."""
    try:
        # Not dedented, which fails if a string has a line at the margin.
        tree = ast.parse(f"class _:\n{inspect.getsource(method)}")
    except (OSError, SyntaxError, TypeError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
            yield from (node.left, node.right)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) not in _INSPECTING_FUNCTIONS:
            yield from (*node.args, *(keyword.value for keyword in node.keywords))

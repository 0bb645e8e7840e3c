"""Prints a model together with its block annotations."""

import builtins
import textwrap
from typing import Any

from torch import nn


def module_repr(m: nn.Module) -> str:
    hooks = "".join(f"{hook!r} " for hook in m._forward_pre_hooks.values())
    children = [f"({name}): {module_repr(child)}" for name, child in m._modules.items() if child is not None]
    body = "\n".join([*m.extra_repr().splitlines(), *children])
    if children or "\n" in body:
        body = f"\n{textwrap.indent(body, '  ')}\n"
    return f"{hooks}{m._get_name()}({body})"


def print(m: Any) -> None:
    builtins.print(module_repr(m) if isinstance(m, nn.Module) else m)

"""Groups a model's weights into layers by their names. A model is cut between layers, and recomputed by layers."""

import os
from itertools import groupby
from typing import Dict, List

from .flow import owner_of
from .terms import Term

Layer = List[str]  #: the names of its weights

#: A module is one layer if it has at most this share of the weights. That is more for the member of a list of layers.
_SHARE, _SHARE_IN_A_LIST = 1 / 32, 1 / 4


def layers_of(terms: List[Term], at_least: int) -> List[Layer]:
    """Returns them in the order of their first use. If they are too few, each module with weights is a layer."""
    sizes: Dict[str, int] = {}
    for weight in (each for term in terms for each in term.operands if each.op == "weight"):
        if owner_of(weight.args[0]) == weight.args[0]:
            sizes.setdefault(weight.args[0], weight.size)
    layers = _split(list(sizes), 1, sizes, sum(sizes.values()))
    return layers if len(layers) >= at_least else _split(list(sizes), 1, sizes, 0)


def _split(names: List[str], depth: int, sizes: Dict[str, int], total: int) -> List[Layer]:
    layers = []
    for path, members in groupby(names, lambda name: _module_of(name)[:depth]):
        group = list(members)
        share = _SHARE_IN_A_LIST if path[-1].isdecimal() else _SHARE
        is_whole = len(path) < depth or sum(map(sizes.__getitem__, group)) <= share * total
        layers += [group] if is_whole else _split(group, depth + 1, sizes, total)
    return layers


def _module_of(name: str) -> List[str]:
    """A weight of the root, or of a list of parameters, counts as a module."""
    parts = name.split(".")
    return parts if len(parts) == 1 or parts[-1].isdecimal() else parts[:-1]


def name_of(layer: Layer) -> str:
    return ".".join(os.path.commonprefix([_module_of(name) for name in layer]))

"""The folder of compiled programs. As in PopART, the key has types, shapes and options, but no constant's values.

An entry holds the constants of the program that was compiled first, and a later program of the same key runs those.
"""

import hashlib
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, Dict, Iterator, List, Optional, Tuple
from zipfile import BadZipFile

import numpy as np
import torch
from torch._ops import OpOverload

from ..errors import Error
from ..log import logger
from .graph import Graph, Node, Value, substitute
from .hyperparameters import Hyperparameters

if TYPE_CHECKING:
    from ..options import Options

_BEYOND_THE_PROGRAM = {
    "auto_round_num_ipus", "cachePath", "compilation_progress_bar_fn", "connection_type", "distributed_process_id",
    "ipu_id", "ipu_version", "log_dir", "max_repeat_logs", "model_name", "random_seed", "saveInitializersToFile",
}  # fmt: skip
_NUMBER_TYPES = ("Tensor", "number", "Optional[number]")
_HAVE_ATTRIBUTES = {"constant_pad_nd", "elu", "hardtanh", "leaky_relu"}


def take_or_store(graph: Graph, options: "Options", ipus: int, optimizer: Optional[Hyperparameters]) -> bool:
    """Tells whether the cache had the program. Then ``graph`` has got that program's constants."""
    settings = options._Popart.options
    if not settings.get("enableEngineCaching"):
        return False
    path = Path(settings.get("cachePath", "session_cache"), _key(graph, options, ipus, optimizer) + ".npz")
    constants = _used_constants(graph)
    numbers = [(node, position) for node in graph.nodes for position in _number_positions(node)]
    stored = _read(path)
    if stored is None:
        arrays = [graph.constants[value].numpy() for value in constants]
        _write(path, [*arrays, *(np.asarray(node.args[position]) for node, position in numbers)])
        return False
    for value, array in zip(constants, stored):
        graph.constants[value] = torch.empty_like(graph.constants[value]).copy_(torch.from_numpy(array))
    for (node, position), array in zip(numbers, stored[len(constants) :]):
        node.args = (*node.args[:position], array.item(), *node.args[position + 1 :])
    return True


def _used_constants(graph: Graph) -> List[Value]:
    used = {value for node in graph.nodes for value in node.reads}.union(graph.outputs)
    return [value for value in graph.constants if value in used]


def _number_positions(node: Node) -> List[int]:
    """Of the Python numbers that PopTorch turns into constant tensors."""
    if not isinstance(node.op, OpOverload) or node.name in _HAVE_ATTRIBUTES:
        return []
    return [
        position
        for position, (declared, given) in enumerate(zip(node.op._schema.arguments, node.args))
        if type(given) in (int, float) and str(declared.type) in _NUMBER_TYPES
    ]


def _key(graph: Graph, options: "Options", ipus: int, optimizer: Optional[Hyperparameters]) -> str:
    settings = sorted((key, repr(each)) for key, each in options.toDict().items() if key not in _BEYOND_THE_PROGRAM)
    parts = [torch.__version__, ipus, settings, list(graph.weights), *_described(graph)]
    if optimizer is not None:
        groups = [{"loss_scaling": optimizer.loss_scaling}, optimizer.defaults, *optimizer.groups]
        constants = [{name: each.value for name, each in group.items() if each.constant} for group in groups]
        parts += [optimizer.kind, optimizer.fixed, constants]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _described(graph: Graph) -> Iterator[Any]:
    numbers: Dict[Value, int] = {}

    def describe(value: Value) -> Tuple[Any, ...]:
        return numbers.setdefault(value, len(numbers)), tuple(value.shape), value.dtype

    yield [describe(value) for value in (*graph.inputs, *graph.weights.values())]
    for node in graph.nodes:
        hidden = _number_positions(node)
        args = [type(each) if position in hidden else each for position, each in enumerate(node.args)]
        yield node.name, node.placement, substitute((args, node.kwargs, node.outputs), Value, describe)
    yield [describe(value) for value in graph.outputs]


def _read(path: Path) -> Optional[List[np.ndarray]]:
    if not path.exists():
        return None
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return [arrays[f"arr_{position}"] for position in range(len(arrays))]
    except (BadZipFile, EOFError, KeyError, OSError, ValueError):
        logger.warning("The cache file %s is damaged, so the program is compiled again.", path)
        return None


def _write(path: Path, arrays: List[np.ndarray]) -> None:
    """Another process may be reading the same entry."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".partial", delete=False) as file:
            np.savez(file, *arrays)
        os.replace(file.name, path)
    except OSError as error:
        raise Error(f"The executable cache {path.parent} cannot be written ({error}). Use another folder.") from error

"""Finds and replaces the tensors in the structures that PopTorch can traverse."""

from abc import ABC, abstractmethod
from typing import Any, Callable, Dict, Iterable, Iterator, List, Optional

from torch import Tensor

from .errors import createPoptorchError


class ICustomArgParser(ABC):
    """Makes a type of the user's traversable."""

    @abstractmethod
    def yieldTensors(self, struct: Any) -> Iterable[Tensor]:
        """Yields every tensor of ``struct``, always in the same order."""

    @abstractmethod
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[Tensor]) -> Any:
        """Builds a structure like the original, taking its tensors from the iterator."""


custom_parsers: Dict[type, ICustomArgParser] = {}


def registerCustomArgParser(arg_data_type: type, arg_parser: Optional[ICustomArgParser]) -> None:
    if arg_parser is None:
        custom_parsers.pop(arg_data_type, None)
    elif isinstance(arg_parser, ICustomArgParser):
        custom_parsers[arg_data_type] = arg_parser
    else:
        raise createPoptorchError(f"arg_parser must inherit from ICustomArgParser, but it is {arg_parser!r}.")


def parser_for(value: Any) -> Optional[ICustomArgParser]:
    exact = custom_parsers.get(type(value))
    return exact or next((parser for kind, parser in custom_parsers.items() if isinstance(value, kind)), None)


def flattenTensorStructure(tensors: Any, canonical_structure: Any = None) -> List[Tensor]:
    """Lists the tensors of a structure. Dictionaries are read in the key order of ``canonical_structure``."""
    found: List[Tensor] = []
    _collect(tensors, tensors if canonical_structure is None else canonical_structure, found)
    return found


def _collect(value: Any, model: Any, found: List[Tensor]) -> None:
    parser = parser_for(value) if custom_parsers else None
    if parser is not None:
        found.extend(parser.yieldTensors(value))
    elif isinstance(value, Tensor):
        found.append(value)
    elif isinstance(value, (list, tuple)):
        for item, model_item in zip(value, model):
            _collect(item, model_item, found)
    elif isinstance(value, dict):
        for key in model:
            _collect(value[key], model[key], found)


def reconstructTensorStructure(
    structure: Any, values: Iterable[Any], filter_fn: Callable[[Tensor], bool] = lambda tensor: True
) -> Any:
    """Copies a structure, with the next of ``values`` in place of each tensor that passes the filter."""
    return _rebuild(structure, iter(values), filter_fn)


def _rebuild(value: Any, supply: Iterator[Any], wanted: Callable[[Tensor], bool]) -> Any:
    parser = parser_for(value) if custom_parsers else None
    if parser is not None:
        return parser.reconstruct(value, supply)
    if isinstance(value, Tensor):
        return next(supply) if wanted(value) else value
    if isinstance(value, (list, tuple)):
        items = [_rebuild(item, supply, wanted) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") and hasattr(value, "_asdict") else type(value)(items)
    if isinstance(value, dict):
        return type(value)({key: _rebuild(item, supply, wanted) for key, item in value.items()})
    return value

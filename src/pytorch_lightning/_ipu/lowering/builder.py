"""Runs torch code on tensors without values, and writes down the terms that compute the same.

The tensors are real, but their memory is never touched. So torch itself works out every view, and a tensor's term is
the window that its strides cut from the term of its storage. A tensor whose storage has no term is a constant.
"""

from contextlib import contextmanager
from typing import Any, Callable, Dict, Iterator, List, Optional, Sequence, Tuple

import torch
from torch import Tensor

from ..base.calls import Arguments, Keywords, map_tensors, tensors_in, written_by
from ..base.private import (
    COMPOSITE,
    DispatchMode,
    current_dispatch_mode,
    decompositions,
    has_kernel,
    kernel_caller,
    no_dispatch,
    schema_of,
)
from ..base.storages import storage_id
from ..tape.widening import run_operator
from ..tape.windows import Window
from . import windows
from .cutoffs import Cutoffs
from .selecting import Origins
from .terms import Term, Terms, Unsupported

#: The rewrite for each ATen operator, by the operator's name without its overload.
REWRITES: Dict[str, Callable] = {}
_NEED_ONLY_SHAPES = {
    "empty_like", "full_like", "is_same_size", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros",
    "ones_like", "result_type", "zeros_like",
}  # fmt: skip
_WAY_OUT = "Write it with other operators, or move it before the first use of a weight or into a batch-end hook."
#: Stands for the result of an operator that only makes a view, which torch can do without any values.
_VIEW = object()


def rewrite(names: str) -> Callable[[Callable], Callable]:
    """Returns a decorator that registers a rewrite for the ATen operators in ``names``, separated by spaces.

    A rewrite takes the operator's arguments. If it returns ``NotImplemented``, torch's decomposition is used.
    """

    def register(function: Callable) -> Callable:
        REWRITES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def current() -> "Builder":
    """Returns the builder under which the calling rewrite runs."""
    return current_dispatch_mode()


def emit(op: str, args: Sequence[Any], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Adds an operator of the core to the lowered graph, and returns the tensor that stands for its result."""
    builder = current()
    with no_dispatch():
        if 0 in shape:
            return torch.empty(shape, dtype=dtype)
        term = builder.terms.make(op, map_tensors(args, builder.term), shape, dtype)
        popart_derives = builder.is_training and not builder.avoids_fused_operators
        return builder.tensor(builder.cutoffs.shielded(term) if popart_derives else term)


def has_gradient(*tensors: Any) -> bool:
    """Tells whether a gradient passes through any of the arguments. They may include Python numbers."""
    return any(term.has_gradient for term in map(current().storage_term, tensors_in(tensors)) if term is not None)


def may_be_nan(*tensors: Any) -> bool:
    """Tells whether any of the arguments follows from the batch's floats or from an infinity, without a layer."""
    builder = current()
    with no_dispatch():
        return any(builder.origins.may_be_nan(term) for term in map(builder.storage_term, tensors_in(tensors)) if term)


def is_constant(tensor: Any) -> bool:
    """Tells whether the argument is a Python number, or a tensor whose values are known while lowering."""
    return not isinstance(tensor, Tensor) or current().storage_term(tensor) is None


class Builder(DispatchMode):
    """A dispatch mode that turns the ATen operators which run under it into terms.

    ``lower.py`` makes one for each lowering. An operator on constants alone is simply computed. Any other goes to its
    rewrite or to torch's decomposition, again and again, until only views and operators of the core are left.
    """

    def __init__(self, is_training: bool) -> None:
        super().__init__()
        self.terms = Terms()
        self.cutoffs, self.origins = Cutoffs(self.terms), Origins()
        #: Whether PopART will derive the gradients.
        self.is_training = is_training
        #: Whether rewrites have to avoid fused operators, since ``derivatives.py`` will derive the current call.
        self.avoids_fused_operators = False
        #: The term that each storage holds. The tensor keeps the storage alive, so that its id is not used again.
        self._storages: Dict[int, Tuple[Tensor, Term]] = {}
        #: The operators whose decompositions are running. One that comes up again would recurse for ever.
        self._decomposing: List[Any] = []

    @contextmanager
    def building(self) -> Iterator[None]:
        """Lowers the torch calls within the block, whose tensors lose their terms when it ends.

        Autograd is off, so that composite operators arrive whole.
        """
        try:
            with torch.inference_mode(), self:
                yield
        finally:
            self._storages.clear()

    def storage_term(self, tensor: Tensor) -> Optional[Term]:
        """Returns the term of the tensor's whole storage, or ``None`` if the tensor is a constant or empty."""
        if not tensor.numel() or storage_id(tensor) not in self._storages:
            return None
        _, term = self._storages[storage_id(tensor)]
        return term

    def tensor(self, term: Term) -> Tensor:
        """Returns a new tensor that stands for the term."""
        with no_dispatch():
            tensor = torch.empty(term.shape, dtype=term.dtype, device="cpu")
        self._storages[storage_id(tensor)] = tensor, term
        return tensor

    def term(self, tensor: Tensor) -> Term:
        """Returns the term for the tensor's current values. The tensor may be a view or a constant."""
        if tensor.is_complex() or tensor.layout is not torch.strided:
            kind = tensor.dtype if tensor.layout is torch.strided else tensor.layout
            raise Unsupported(f"An IPU has no {kind}. Use real, dense float32 or float16 tensors.")
        whole = self.storage_term(tensor)
        with no_dispatch():
            if whole is None:
                return self.terms.constant(tensor)
            if whole.dtype != tensor.dtype:
                raise Unsupported("An IPU cannot view a tensor's bits as another type. Convert it with `.to(dtype)`.")
            return windows.read(self.terms, whole, _window(tensor))

    def write(self, target: Tensor, source: Tensor) -> Tensor:
        """Records that ``target`` now holds ``source``, which has the same shape and type, and returns ``target``."""
        if not target.numel():
            return target
        part = self.term(source)
        whole = self.storage_term(target)
        with no_dispatch():
            size = target.untyped_storage().nbytes() // target.element_size()
            if whole is None or whole.size != size:
                if target.numel() == size:  # all of the old values are overwritten
                    old_values = torch.zeros((), dtype=target.dtype).expand(size)
                else:
                    old_values = target.as_strided([size], [1], 0)
                whole = self.terms.constant(old_values)
            self._storages[storage_id(target)] = target, windows.replace(self.terms, whole, _window(target), part)
        return target

    def __torch_dispatch__(self, op: Any, types: Any, args: Arguments = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = schema_of(op).name.partition("::")[2]
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        is_known = not is_random and all(self.storage_term(each) is None for each in tensors_in((args, kwargs)))
        if is_known or name in _NEED_ONLY_SHAPES or torch.Tag.inplace_view in op.tags:
            return run_operator(op, args, kwargs)
        with self:
            result = self._lower_operator(op, name, args, kwargs)
        return op(*args, **kwargs) if result is _VIEW else result

    def _lower_operator(self, op: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
        """Lowers an operator in the first of several ways that applies, and returns its result or ``_VIEW``."""
        if op.namespace == "prims":
            return _VIEW if name == "view_of" else op.prim_impl(*args, **kwargs)
        # An overload with `out=` is the plain operator and a copy.
        outputs = [each.name for each in schema_of(op).arguments if each.kwarg_only and each.alias_info is not None]
        if outputs:
            targets = [kwargs.pop(key) for key in outputs]
            for target, value in zip(targets, tensors_in(op.overloadpacket(*args, **kwargs))):
                target.resize_(value.shape).copy_(value)
            return targets[0] if len(targets) == 1 else tuple(targets)
        result = REWRITES[name](*args, **kwargs) if name in REWRITES else NotImplemented
        if result is not NotImplemented:
            return result
        # So is an operator that works in place: `add_` becomes `add`, and `__iand__` becomes `__and__`.
        out_of_place = "__" + name[3:] if name.startswith("__i") else name[:-1]
        if written_by(op, args, kwargs) and isinstance(args[0], Tensor) and hasattr(torch.ops.aten, out_of_place):
            return args[0].copy_(getattr(torch.ops.aten, out_of_place)(*args, **kwargs))
        if has_kernel(op.name(), COMPOSITE):
            return kernel_caller(op)(COMPOSITE, *args, **kwargs)
        returns_view = any(each.alias_info and not each.alias_info.is_write for each in schema_of(op).returns)
        if returns_view or name == "_unsafe_view":
            return _VIEW
        return self._decompose(op, name, args, kwargs)

    def _decompose(self, op: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
        """Runs the decomposition that torch's table has for the operator, or raises ``Unsupported``."""
        with no_dispatch():
            table = decompositions()
        if name == "_local_scalar_dense":
            raise Unsupported(f"The call looks at the values of a tensor, and an IPU program cannot. {_WAY_OUT}")
        result = NotImplemented
        if op in table and op not in self._decomposing:
            self._decomposing.append(op)
            try:
                result = table[op](*args, **kwargs)
            finally:
                self._decomposing.pop()
        if result is NotImplemented:
            raise Unsupported(f"The operator `{name}` has no form on an IPU. {_WAY_OUT}")
        return result


def _window(tensor: Tensor) -> Window:
    return Window(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

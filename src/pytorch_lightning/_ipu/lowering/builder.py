"""Runs torch code on tensors without values, and writes down the terms that compute the same.

The tensors are real, but their memory is never touched. So torch itself works out every view, and a tensor's term is
the window that its strides cut from the term of its storage. A tensor whose storage has no term is a constant.
"""

from contextlib import contextmanager
from typing import Any, Callable, Dict, Iterator, List, Sequence, Tuple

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
from .terms import Term, Terms, Unsupported

REWRITES: Dict[str, Callable] = {}
_NEED_ONLY_SHAPES = {
    "empty_like", "full_like", "is_same_size", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros",
    "ones_like", "result_type", "zeros_like",
}  # fmt: skip
_WAY_OUT = "Write it with other operators, or move it before the first use of a weight or into a batch-end hook."


def rewrite(names: str) -> Callable[[Callable], Callable]:
    """For ATen operators, with their arguments. ``NotImplemented`` leaves the call to torch's decomposition."""

    def register(function: Callable) -> Callable:
        REWRITES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def current() -> "Builder":
    return current_dispatch_mode()


def emit(op: str, args: Sequence[Any], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The result of an operator of the core."""
    builder = current()
    with no_dispatch():
        if 0 in shape:
            return torch.empty(shape, dtype=dtype)
        term = builder.terms.make(op, map_tensors(args, builder.term), shape, dtype)
        is_poparts = builder.is_training and not builder.spells_out
        return builder.tensor(builder.cutoffs.shielded(term) if is_poparts else term)


def has_gradient(*tensors: Any) -> bool:
    return any(term.has_gradient for term in map(current().memory_of, tensors_in(tensors)) if term is not None)


def is_constant(tensor: Any) -> bool:
    return not isinstance(tensor, Tensor) or current().memory_of(tensor) is None


class Builder(DispatchMode):
    def __init__(self, is_training: bool) -> None:
        """``is_training`` tells whether PopART will derive the gradients."""
        super().__init__()
        self.terms, self.is_training = Terms(), is_training
        self.cutoffs = Cutoffs(self.terms)
        self.spells_out = False  #: whether to do without fused operators, since we derive the call ourselves
        self._memories: Dict[int, Tuple[Tensor, Term]] = {}
        self._decomposing: List[Any] = []

    @contextmanager
    def building(self) -> Iterator[None]:
        """Without autograd, composite operators arrive whole."""
        try:
            with torch.inference_mode(), self:
                yield
        finally:
            self._memories.clear()

    def memory_of(self, tensor: Tensor) -> Any:
        memory = self._memories.get(storage_id(tensor)) if tensor.numel() else None
        return memory and memory[1]

    def tensor(self, term: Term) -> Tensor:
        with no_dispatch():
            tensor = torch.empty(term.shape, dtype=term.dtype, device="cpu")
        self._memories[storage_id(tensor)] = tensor, term
        return tensor

    def term(self, tensor: Tensor) -> Term:
        if tensor.is_complex() or tensor.layout is not torch.strided:
            kind = tensor.dtype if tensor.layout is torch.strided else tensor.layout
            raise Unsupported(f"An IPU has no {kind}. Use real, dense float32 or float16 tensors.")
        whole = self.memory_of(tensor)
        with no_dispatch():
            if whole is None:
                return self.terms.constant(tensor)
            if whole.dtype != tensor.dtype:
                raise Unsupported("An IPU cannot view a tensor's bits as another type. Convert it with `.to(dtype)`.")
            return windows.read(self.terms, whole, _window(tensor))

    def write(self, target: Tensor, source: Tensor) -> Tensor:
        """``source`` has the target's shape and type."""
        if target.numel():
            part, whole = self.term(source), self.memory_of(target)
            with no_dispatch():
                size = target.untyped_storage().nbytes() // target.element_size()
                if whole is None or whole.size != size:
                    is_replaced = target.numel() == size
                    whole = self.terms.constant(
                        torch.zeros((), dtype=target.dtype).expand(size)
                        if is_replaced
                        else target.as_strided([size], [1], 0)
                    )
                self._memories[storage_id(target)] = target, windows.replace(self.terms, whole, _window(target), part)
        return target

    def __torch_dispatch__(self, op: Any, types: Any, args: Arguments = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, schema_of(op).name.partition("::")[2]
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        is_known = not is_random and all(self.memory_of(each) is None for each in tensors_in((args, kwargs)))
        if is_known or name in _NEED_ONLY_SHAPES or torch.Tag.inplace_view in op.tags:
            return run_operator(op, args, kwargs)
        with self:
            result = self._lowered(op, name, args, kwargs)
        return op(*args, **kwargs) if result is _VIEW else result

    def _lowered(self, op: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
        if op.namespace == "prims":
            return _VIEW if name == "view_of" else op.prim_impl(*args, **kwargs)
        outputs = [each.name for each in schema_of(op).arguments if each.kwarg_only and each.alias_info is not None]
        if outputs:
            targets = [kwargs.pop(key) for key in outputs]
            for target, value in zip(targets, tensors_in(op.overloadpacket(*args, **kwargs))):
                target.resize_(value.shape).copy_(value)
            return targets[0] if len(targets) == 1 else tuple(targets)
        result = REWRITES[name](*args, **kwargs) if name in REWRITES else NotImplemented
        if result is not NotImplemented:
            return result
        plain = "__" + name[3:] if name.startswith("__i") else name[:-1]
        if written_by(op, args, kwargs) and isinstance(args[0], Tensor) and hasattr(torch.ops.aten, plain):
            return args[0].copy_(getattr(torch.ops.aten, plain)(*args, **kwargs))
        if has_kernel(op.name(), COMPOSITE):
            return kernel_caller(op)(COMPOSITE, *args, **kwargs)
        if name == "_unsafe_view" or any(
            each.alias_info and not each.alias_info.is_write for each in schema_of(op).returns
        ):
            return _VIEW
        return self._decomposed(op, name, args, kwargs)

    def _decomposed(self, op: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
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


_VIEW = object()


def _window(tensor: Tensor) -> Window:
    return Window(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

"""Places consecutive layers on consecutive IPUs."""

from typing import Any, Dict, Iterable, List, Optional, Sequence, TypeVar

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from .arguments import whole_number
from .balance import balanced_counts
from .executor import tracing_poptorch

Layers = TypeVar("Layers", bound=Iterable[nn.Module])


def pipeline(
    layers: Layers,
    layers_per_ipu: Optional[Sequence[int]] = None,
    *,
    ipus: Optional[int] = None,
    first_ipu: int = 0,
    recompute: bool = False,
) -> Layers:
    """Places `layers` on IPUs, in place, and returns them. Calling it again replaces their placement.

    As with ``poptorch.BeginBlock``, whatever runs after a layer stays on its IPU until the next placed layer. Only
    hooks are added, and they act only inside a PopTorch executor, so the state dict is unchanged and the model still
    runs anywhere.

    Args:
        layers: A list, tuple, ``nn.ModuleList`` or ``nn.Sequential``, in the order in which the layers are called.
        layers_per_ipu: How many layers each IPU gets. A zero leaves that IPU to other parts of the model.
        ipus: Instead of `layers_per_ipu`, the number of IPUs. The fullest gets as few bytes of parameters as it can.
        first_ipu: The IPU that the counting starts at.
        recompute: Keep each layer's output, so that the pipeline's backward pass recomputes one layer at a time
            instead of all the layers of an IPU at once.
    """
    members = _members(layers)
    first_ipu = whole_number("first_ipu", first_ipu, minimum=0)
    counts = _counts(members, layers_per_ipu, ipus)
    ipu_ids = [first_ipu + offset for offset, count in enumerate(counts) for _ in range(count)]
    _refuse_conflicts(members, ipu_ids)

    for layer in members:
        _remove_placement(layer)
    for index, (layer, ipu_id) in enumerate(zip(members, ipu_ids)):
        # One block per IPU: under `AutoStage.AutoIncrement` every block is a pipeline stage.
        if index == 0 or ipu_id != ipu_ids[index - 1]:
            # In front of other pre-hooks, which may compute the layer's weights.
            layer.register_forward_pre_hook(_BeginBlock(ipu_id), prepend=True)
    if recompute:
        for layer in dict.fromkeys(members):
            layer.register_forward_hook(_checkpoint_output)
    return layers


class _BeginBlock:
    def __init__(self, ipu_id: int) -> None:
        self.ipu_id = ipu_id

    def __call__(self, module: nn.Module, inputs: Any) -> None:
        poptorch = tracing_poptorch()
        if poptorch is not None:
            poptorch.Block.start(ipu_id=self.ipu_id)

    def __repr__(self) -> str:
        # The strategy reads a model's placement from this form, which is that of PopTorch's own hook.
        return f"BeginBlock(user_id=None, ipu_id={self.ipu_id})"


def _checkpoint_output(module: nn.Module, inputs: Any, output: Any) -> Any:
    poptorch = tracing_poptorch()
    if poptorch is None:
        return None
    return apply_to_collection(
        output, Tensor, lambda t: poptorch.recomputationCheckpoint(t) if t.is_floating_point() else t, allow_frozen=True
    )


def _members(layers: Any) -> List[nn.Module]:
    if not isinstance(layers, (list, tuple, nn.ModuleList, nn.Sequential)):
        raise TypeError(
            f"`layers` is a {type(layers).__name__}, which is not a sequence of layers. Pass a list, an"
            " `nn.ModuleList` or an `nn.Sequential`, in the order in which the layers are called."
        )
    if len(layers) == 0:
        raise ValueError("`layers` is empty, so there is nothing to place. Pass at least one layer.")
    for index, layer in enumerate(layers):
        if not isinstance(layer, nn.Module):
            raise TypeError(f"`layers[{index}]` is {layer!r}, which cannot take a hook. Wrap it in an `nn.Module`.")
        if type(layer).forward is nn.Module.forward and "forward" not in vars(layer):
            raise TypeError(
                f"`layers[{index}]` is a {type(layer).__name__}, which has no `forward` and so is never called. Pass"
                " the layers inside it, as in `[embedding, *blocks]`."
            )
    return list(layers)


def _counts(members: List[nn.Module], layers_per_ipu: Optional[Sequence[int]], ipus: Optional[int]) -> List[int]:
    if (layers_per_ipu is None) == (ipus is None):
        raise ValueError(
            f"Got `layers_per_ipu={layers_per_ipu!r}` and `ipus={ipus!r}`, but exactly one must decide the split. Pass"
            " counts such as `[2, 4]`, or `ipus=2` to balance by parameter size."
        )
    if ipus is not None:
        if whole_number("ipus", ipus, minimum=1) > len(members):
            raise ValueError(
                f"`ipus={ipus}` would leave an IPU without any of the {len(members)} layers. Pass at most"
                f" `ipus={len(members)}`, or list smaller layers."
            )
        sizes = [sum(p.numel() * p.element_size() for p in layer.parameters()) for layer in members]
        return balanced_counts(sizes, ipus)
    if not isinstance(layers_per_ipu, Iterable):
        raise TypeError(
            f"`layers_per_ipu` is {layers_per_ipu!r}, but it needs one count per IPU. Pass a list such as `[2, 4]`, or"
            " `ipus=` by name."
        )
    counts = [whole_number(f"layers_per_ipu[{i}]", count, minimum=0) for i, count in enumerate(layers_per_ipu)]
    if sum(counts) != len(members):
        raise ValueError(
            f"`layers_per_ipu={counts}` places {sum(counts)} layers, but there are {len(members)}. Make the counts add"
            f" up to {len(members)}."
        )
    return counts


def _refuse_conflicts(members: List[nn.Module], ipu_ids: List[int]) -> None:
    homes: Dict[nn.Module, int] = {}
    for index, (layer, ipu_id) in enumerate(zip(members, ipu_ids)):
        if homes.setdefault(layer, ipu_id) != ipu_id:
            raise ValueError(
                f"`layers[{index}]` would go on IPU {ipu_id}, but the same module is already on IPU {homes[layer]}."
                " Choose `layers_per_ipu` so that all its uses share an IPU."
            )
        for module in layer.modules():
            for hook in module._forward_pre_hooks.values():
                if not isinstance(hook, _BeginBlock) and repr(hook).startswith("BeginBlock("):
                    raise ValueError(
                        f"`layers[{index}]` already has {hook!r}, which would override this placement. Call"
                        " `poptorch.removeBlocks` on it first, or leave it out."
                    )


def _remove_placement(layer: nn.Module) -> None:
    """Finds the hooks by their type, since a handle would not follow the layer through a copy."""
    for module in layer.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in [k for k, hook in hooks.items() if isinstance(hook, _BeginBlock) or hook is _checkpoint_output]:
                del hooks[key]

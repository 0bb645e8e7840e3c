"""Pads batches of sequences to a few fixed lengths, since each shape is a compile."""

import math
from collections.abc import Mapping
from itertools import islice
from typing import Any, Dict, Hashable, Iterable, Iterator, List, Optional, Sequence

import torch.nn.functional as F
from pytorch_lightning._ipu.base import trees
from torch import Tensor

from .nn.arguments import whole_number

_SHORTEST = 16
_IGNORED_LABEL = -100
_TOKENS = ("input_ids", "decoder_input_ids")
_FILL = {
    "attention_mask": 0,
    "decoder_attention_mask": 0,
    "global_attention_mask": 0,
    "position_ids": 0,
    "special_tokens_mask": 1,
    "token_type_ids": 0,
}
_ELSEWHERE = ("dataset", "batch_size", "sampler", "batch_sampler", "state_dict", "load_state_dict")


class PaddedLoader:
    """The batches of ``loader``, with each sequence padded along its second dimension. Nothing is ever cut off.

    Args:
        loader: Yields mappings, such as those of Hugging Face's collators, or tuples or lists.
        lengths: The lengths to choose from. Beyond the longest, its multiples serve. By default 16, 32, 64 and so on.
        fill: The value to pad with, by key or position. Hugging Face's keys are known: a mask gets 0, labels get -100,
            and tokens get the padding token of the collator's tokenizer, or else 0. ``None`` leaves a tensor alone.
        side: ``"right"`` or ``"left"``. By default the side of the collator's tokenizer, or else the right.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        lengths: Optional[Sequence[int]] = None,
        fill: Optional[Dict[Hashable, Optional[float]]] = None,
        side: Optional[str] = None,
    ) -> None:
        tokenizer = getattr(getattr(loader, "collate_fn", None), "tokenizer", None)
        self.loader, self.side = loader, side or getattr(tokenizer, "padding_side", "right")
        if self.side not in ("left", "right"):
            raise ValueError(f"`side` is {side!r}, which is unknown. Pass 'left' or 'right'.")
        if lengths is not None and (not isinstance(lengths, Iterable) or not list(lengths)):
            raise ValueError(f"`lengths` is {lengths!r}. Pass one or more lengths, such as [32, 128], or None.")
        self.lengths = lengths and sorted(whole_number("lengths", each, minimum=1) for each in lengths)
        token = getattr(tokenizer, "pad_token_id", None) or 0
        self.fill: Dict[Hashable, Any] = {**_FILL, **dict.fromkeys(_TOKENS, token), **(fill or {})}  # type: ignore
        #: So many batches in a row get one length. `IPUStrategy` sets it.
        self.batches_per_call = 1

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name not in _ELSEWHERE:
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __iter__(self) -> Iterator[Any]:
        batches, widths = iter(self.loader), {}  # type: ignore[var-annotated]
        while group := list(islice(batches, self.batches_per_call)):
            parts = [_parts(batch) for batch in group]
            fills = [self._fills(each, widths) for each in parts]
            length = self._length(
                max((each[key].shape[1] for each, fill in zip(parts, fills) for key in fill), default=0)
            )
            for batch, each, fill in zip(group, parts, fills):
                padded = [self._padded(item, length, fill[key]) if key in fill else item for key, item in each.items()]
                yield trees.rebuild(batch, tuple(each), padded)

    def _fills(self, parts: Dict[Hashable, Any], widths: Dict[Hashable, int]) -> Dict[Hashable, Any]:
        """``widths`` has the second dimension of the tensors that have been left as they are."""
        rows = {key: item for key, item in parts.items() if isinstance(item, Tensor) and item.dim() > 1}
        known = {"labels": _IGNORED_LABEL, **self.fill} if _has_token_labels(rows) else self.fill
        for key, item in rows.items():
            if key not in known and widths.setdefault(key, item.shape[1]) != item.shape[1]:
                raise ValueError(
                    f"`batch[{key!r}]` has the length {item.shape[1]} after {widths[key]}, and nothing says what to pad"
                    f" it with. Pass `fill={{{key!r}: VALUE}}`, with a value that the model and the loss ignore."
                )
        return {key: known[key] for key in rows if known.get(key) is not None}

    def _length(self, longest: int) -> int:
        if not self.lengths:
            return max(_SHORTEST, 1 << (longest - 1).bit_length())
        fitting = (each for each in self.lengths if each >= longest)
        return next(fitting, math.ceil(longest / self.lengths[-1]) * self.lengths[-1])

    def _padded(self, tensor: Tensor, length: int, value: Any) -> Tensor:
        missing = length - tensor.shape[1]
        widths: List[int] = [missing, 0] if self.side == "left" else [0, missing]
        return F.pad(tensor, [0, 0] * (tensor.dim() - 2) + widths, value=value)


def _parts(batch: Any) -> Dict[Hashable, Any]:
    if isinstance(batch, Mapping):
        return dict(batch)
    if isinstance(batch, (list, tuple)):
        return dict(enumerate(batch))
    raise TypeError(
        f"`PaddedLoader` got a batch of type {type(batch).__name__}. Let the loader yield a dict, a tuple or a list."
        " For graphs, use `torch_geometric.transforms.Pad`."
    )


def _has_token_labels(rows: Dict[Hashable, Tensor]) -> bool:
    """Labels with a column for each class are floats, or else zeros and ones."""
    labels = rows.get("labels")
    if labels is None or labels.is_floating_point():
        return False
    is_as_long = any(key in rows and rows[key].shape[1] == labels.shape[1] for key in _TOKENS)
    return is_as_long or bool(((labels < 0) | (labels > 1)).any())

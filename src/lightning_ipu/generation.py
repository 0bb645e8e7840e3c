"""``generate()`` for Hugging Face's models, with each round of decoding on the device."""

import sys
from functools import wraps
from typing import Any, Callable, Dict
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from pytorch_lightning._ipu.base.patching import shadowed
from torch import Tensor

from . import ROOTS
from .nn.arguments import whole_number

_OWN_TOKENS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_DECODER_TOKENS = ("decoder_input_ids", "decoder_attention_mask", "decoder_position_ids")
#: These serve the cache, or pick the last position, which is not the last token's any more.
_LEFT_OUT = ("cache_position", "logits_to_keep", "num_logits_to_keep", "past_key_values")
#: The arguments that need a cache or the model's inner values, each with the value that switches it off.
_NOT_TAKEN = {
    "guidance_scale": 1, "inputs_embeds": None, "output_attentions": False, "output_hidden_states": False,
    "past_key_values": None, "penalty_alpha": 0,
}  # fmt: skip
_MOST_ROWS: "WeakKeyDictionary[Any, int]" = WeakKeyDictionary()  # that each model or encoder has been given


def generate(model: Any, length: int, **arguments: Any) -> Any:
    """Returns ``model.generate(**arguments)``. In an evaluation step on an IPU, the device computes each round.

    Args:
        model: A decoder or an encoder-decoder from ``transformers``.
        length: What the texts are padded to: the most tokens that a prompt and its continuation have together. For an
            encoder-decoder, that of the longest source or output.
        arguments: Those of ``model.generate``, by name.
    """
    length, recorder = whole_number("length", length, minimum=1), _running_recorder()
    if recorder is None or recorder.rounds is None:
        return model.generate(**arguments)
    for name, neutral in _NOT_TAKEN.items():
        given = arguments.get(name)
        if given is not None and not (isinstance(given, (int, float)) and given == neutral):
            raise ValueError(f"`lightning_ipu.generate` does not take `{name}`. Call `model.generate` for that.")
    arguments = {name: recorder.read(each) if isinstance(each, Tensor) else each for name, each in arguments.items()}
    with recorder.rounds() as call:
        decoder = _Decoder(model, length, call)
        if model.config.is_encoder_decoder and "encoder_outputs" not in arguments:
            arguments = decoder.with_encoded(arguments)
        with shadowed(model, forward=wraps(model.forward)(lambda **inputs: decoder.last_logits(inputs))):
            return model.generate(**{**arguments, "use_cache": False})


def _running_recorder() -> Any:
    """Lightning has two names, and each has its own tape."""
    modules = filter(None, (sys.modules.get(f"{root}._ipu.tape.recorder") for root in ROOTS))
    return next(filter(None, (module.active() for module in modules)), None)


class _Decoder:
    """Runs the model without a cache on texts of one length. A causal model does not see the padding on the right."""

    def __init__(self, model: Any, length: int, call: Callable) -> None:
        self._model, self._forward, self._length, self._call = model, model.forward, length, call
        self._kind: Any = None  # the class of the latest output

    def with_encoded(self, arguments: Dict[str, Any]) -> Dict[str, Any]:
        arguments, encoder, main = dict(arguments), self._model.get_encoder(), self._model.main_input_name
        for name, each in arguments.items():
            if isinstance(each, Tensor) and name not in ("inputs", main, "attention_mask", *_DECODER_TOKENS):
                raise ValueError(f"`lightning_ipu.generate` cannot give an encoder `{name}`. Call `model.generate`.")
        inputs = {main: arguments["inputs" if "inputs" in arguments else main]}
        mask = arguments.get("attention_mask")
        if main == "input_ids":
            mask = self._padded(self._mask_for(inputs[main], arguments) if mask is None else mask)
            inputs[main], arguments["attention_mask"] = self._padded(inputs[main]), mask
        inputs.update({} if mask is None else {"attention_mask": mask})
        rows = len(inputs[main])
        states = self._call(self._encode, _with_all_rows(inputs, encoder, rows))
        return {**arguments, "encoder_outputs": self._kind(last_hidden_state=states[:rows])}

    def _encode(self, inputs: Dict[str, Any]) -> Tensor:
        output = self._model.get_encoder()(**inputs, return_dict=True)
        self._kind = type(output)
        return output.last_hidden_state

    def _mask_for(self, tokens: Tensor, arguments: Dict[str, Any]) -> Tensor:
        """``generate`` masks the padding token, unless that also ends a text."""
        config = arguments.get("generation_config") or self._model.generation_config
        padding, ends = (arguments.get(name, getattr(config, name)) for name in ("pad_token_id", "eos_token_id"))
        is_masked = padding is not None and padding not in (ends if isinstance(ends, list) else [ends])
        return (tokens != padding).long() if is_masked else torch.ones_like(tokens)

    def last_logits(self, given: Dict[str, Any]) -> Any:
        names = _DECODER_TOKENS if self._model.config.is_encoder_decoder else _OWN_TOKENS
        inputs = {name: each for name, each in given.items() if each is not None and name not in _LEFT_OUT}
        rows, count = inputs[names[0]].shape
        inputs.update({name: self._padded(inputs[name]) for name in names if name in inputs})
        if "encoder_outputs" in inputs:
            inputs["encoder_outputs"] = inputs["encoder_outputs"][0]
        logits = self._call(self._round, (_with_all_rows(inputs, self._model, rows), torch.tensor([count - 1])))
        return self._kind(logits=logits[:rows].float())  # the search runs on the host

    def _round(self, batch: Any) -> Tensor:
        inputs, last = dict(batch[0]), batch[1]
        if "encoder_outputs" in inputs:
            inputs["encoder_outputs"] = (inputs["encoder_outputs"],)
        output = self._forward(**inputs)
        self._kind = type(output)
        return output.logits.index_select(1, last)

    def _padded(self, tokens: Tensor) -> Tensor:
        if tokens.shape[1] > self._length:
            raise ValueError(
                f"A text has reached {tokens.shape[1]} tokens, which is more than `length={self._length}`."
                " Raise `length`, or lower `max_new_tokens`."
            )
        return F.pad(tokens, (0, self._length - tokens.shape[1])).contiguous()


def _with_all_rows(inputs: Dict[str, Any], owner: Any, rows: int) -> Dict[str, Any]:
    """Repeats the last row, so that a short batch needs no program of its own."""
    most = _MOST_ROWS[owner] = max(_MOST_ROWS.get(owner, 0), rows)
    index = torch.arange(most).clamp(max=rows - 1)
    return {
        name: each[index] if isinstance(each, Tensor) and each.dim() and len(each) == rows else each
        for name, each in inputs.items()
    }

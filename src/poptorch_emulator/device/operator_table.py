"""What PopTorch 3.4 and PopART do with each ATen operator, by its arguments, types and ranks.

The source is PopTorch's ``popart_canonicalization/`` and ``dispatch_tracer/``, and PopART's ``op/``. An operator in
``WORKS`` is right in every form that has no row in ``FORMS``. Any other cannot be lowered.
"""

from collections import defaultdict
from typing import Dict, List

import torch

from . import miscomputed as m
from .forms import Call, Form, Verdict

REFUSED, UNTRACEABLE, FAILS, WRONG = Verdict.REFUSED, Verdict.UNTRACEABLE, Verdict.FAILS, Verdict.WRONG

_HAVE_HANDLERS = """
    __and__ __or__ __xor__ _cdist_forward _convolution _embedding_bag _log_softmax _prelu_kernel _softmax _unsafe_view
    abs acos acosh adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d add addcdiv addcmul addmm addmv all amax
    amin any arange argmax argmin argsort asin asinh atan atan2 atanh avg_pool2d avg_pool3d baddbmm bernoulli bilinear
    binary_cross_entropy binary_cross_entropy_with_logits bincount bitwise_and bitwise_not bitwise_or bitwise_xor bmm
    bucketize cat ceil celu clamp clamp_max clamp_min clone col2im constant_pad_nd convolution copy cos cosh
    cosine_embedding_loss count_nonzero cumprod cumsum detach div dot dropout dropout1d dropout2d dropout3d elu
    embedding eq erf erfc exp expand expm1 exponential flip floor floor_divide fmod frac full full_like gather ge gelu
    glu gt hardshrink hardsigmoid hardswish hardtanh hinge_embedding_loss im2col index index_fill index_put index_reduce
    index_select isnan kl_div l1_loss le leaky_relu linalg_cross linalg_vector_norm log log10 log1p log2
    log_sigmoid_forward logical_and logical_not logical_or logsumexp lstm lt margin_ranking_loss masked_fill max
    max_pool1d max_pool2d_with_indices max_pool3d_with_indices maximum mean median min minimum mish mm mse_loss mul
    multilabel_soft_margin_loss mv nansum native_batch_norm native_group_norm native_layer_norm ne neg new_full new_ones
    new_zeros nll_loss2d_forward nll_loss_forward nop norm normal ones ones_like permute pixel_shuffle poisson_nll_loss
    pow prod rand randint randn random randperm reciprocal reflection_pad1d reflection_pad2d relu remainder repeat
    replication_pad1d replication_pad2d replication_pad3d roll round rrelu_with_noise rsqrt rsub scatter scatter_add
    scatter_reduce select sigmoid sign silu sin sinh slice smooth_l1_loss soft_margin_loss softplus softshrink sort
    split split_with_sizes sqrt squeeze stack std std_mean sub sum t take_along_dim tan tanh threshold topk transpose
    triplet_margin_loss trunc unbind unfold uniform unsqueeze upsample_bicubic2d upsample_bilinear2d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d var var_mean view where zeros zeros_like
"""
# torch 2.0.1 builds these from the ones above, or they are what the CPU or a newer torch runs in their place.
_NEED_NO_HANDLER = """
    _adaptive_avg_pool2d _adaptive_avg_pool3d _embedding_bag_forward_only _euclidean_dist _safe_softmax
    _scaled_dot_product_flash_attention_for_cpu _to_copy _trilinear _weight_norm_interface addr deg2rad dist empty
    empty_like empty_strided fill isinf narrow_copy new_empty new_empty_strided pixel_unshuffle rad2deg rand_like
    randint_like randn_like rot90 rrelu_with_noise_functional scalar_tensor unfold_copy unsafe_split
    unsafe_split_with_sizes view_copy zero
"""
_CONVOLUTIONS = "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
_MAX_POOLS = "max_pool1d max_pool2d_with_indices max_pool3d_with_indices"
_AVERAGE_POOLS = "avg_pool2d avg_pool3d"
_ADAPTIVE_POOLS = "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d"
_NORMS = "native_batch_norm native_group_norm native_layer_norm"
_VARIANCES = "std std_mean var var_mean"
REAL_FUNCTIONS = """
    acos acosh asin asinh atan atanh cos cosh erf erfc exp expm1 log log10 log1p log2 rsqrt sigmoid sin sinh sqrt tan
    tanh
"""
WORKS = frozenset(f"{_HAVE_HANDLERS} {_NEED_NO_HANDLER} {_CONVOLUTIONS}".split())

_CAST_FIRST = "Cast the operand with `.float()` first."
_SPELL_OUT = "Write it with other operators."

# fmt: off
FORMS = [
    # Views and copies
    Form("alias", FAILS, "has no handler for {}, which `x[...]` and a slice of the full length make",
         "Use the tensor itself."),
    Form("copy", FAILS, "does not broadcast the source of {}", "Use `.expand_as(target)` on the source.",
         lambda c: c.src.shape != c.x.shape),
    Form("tril triu", FAILS, "knows {} only for constants", "Multiply by a constant mask, or use `masked_fill`."),
    Form("unsqueeze", UNTRACEABLE, "has no in-place form of {}", "Use `unsqueeze`.", lambda c: c.is_in_place),
    Form("add constant_pad_nd fill full full_like index_fill masked_fill new_full scatter", UNTRACEABLE,
         "takes no Python bool for {}", "Pass 1 or 0.", lambda c: bool in map(type, (c.value, c.fill_value, c.alpha))),
    Form("slice", FAILS, "needs both ends of a slice, which this function of torch's leaves out", _SPELL_OUT,
         lambda c: c.start is None or c.end is None),
    Form("cat", FAILS, "cannot join tensors of different ranks", "Leave the empty tensor out.",
         lambda c: len({tensor.dim() for tensor in c.tensors}) > 1),
    Form("nop", WRONG, "passes no gradient through `nop`", "Use `.clone()`.",
         instead=lambda c: c.x.detach(), only_in_gradient=True),

    # Arithmetic
    Form("div", WRONG, "divides integers as integers, and keeps the result an integer", _CAST_FIRST,
         lambda c: c.rounding_mode is None and not m.has_floats(c), m.integer_quotient),
    Form("div floor_divide", WRONG, "rounds a negative quotient of integers towards zero",
         "Subtract the remainder first: `(a - a % b) // b`.",
         lambda c: (c.name == "floor_divide" or c.rounding_mode == "floor") and not m.has_floats(c),
         m.integer_quotient, m.truncation_shows),
    Form("div", WRONG, "ignores the `rounding_mode` of {} for floats", "Apply `floor` or `trunc` to the quotient.",
         lambda c: c.rounding_mode is not None and m.has_floats(c), lambda c: c.x / c.other),
    Form(REAL_FUNCTIONS, FAILS, "does not cast the integers that {} gets", _CAST_FIRST,
         lambda c: not c.x.is_floating_point()),
    Form("atan2", FAILS, "does not cast the integers that {} gets", _CAST_FIRST, lambda c: not m.has_floats(c)),
    Form("min reciprocal", FAILS, "has no {} of booleans", _CAST_FIRST,
         lambda c: c.x.dtype == torch.bool and (c.name == "reciprocal" or c.dim is not None)),
    Form("rsub", WRONG, "ignores the `alpha` of {}", "Multiply by it yourself.",
         lambda c: c.alpha != 1, lambda c: c.other - c.x),
    Form("round", WRONG, "ignores the `decimals` of {}", "Scale, round, and scale back.",
         lambda c: c.decimals, lambda c: c.x.round()),
    Form("bitwise_and bitwise_not bitwise_or bitwise_xor", FAILS, "has no {} for 8-bit integers", "Use `.int()`.",
         lambda c: c.x.dtype in (torch.int8, torch.uint8)),
    Form("__xor__ bitwise_xor", FAILS, "has no exclusive or of booleans", "Use `!=`.",
         lambda c: c.result.dtype == torch.bool),
    Form("fmod remainder", WRONG, "gives the divisor of {} a wrong gradient", "Use `a - (a / b).floor() * b`.",
         lambda c: m.needs_gradient(c.other), m.without_divisor_gradient, only_in_gradient=True),
    Form("clamp clamp_max", FAILS, "cannot apply {} with only `max` to an input or a weight itself",
         "Pass `min` too.", lambda c: c.min is None and c.is_given("self")),
    Form("linalg_cross", FAILS, "misreads a negative `dim` of {}", "Count it from the front.", lambda c: c.dim < 0),

    # Activations
    Form("_prelu_kernel", WRONG, "passes no gradient through PReLU", "Use `torch.where(x > 0, x, weight * x)`.",
         instead=lambda c: m.without(c).detach(), only_in_gradient=True),
    Form("celu", WRONG, "computes ELU in place of CELU", _SPELL_OUT, lambda c: c.alpha != 1, m.plain_elu),

    Form("log_sigmoid_forward", WRONG, "computes `log(sigmoid(x))`, which is infinite below -88",
         "Use `-F.softplus(-x)`.", only_for_values=lambda c: (c.x < -88).any()),
    Form("dropout dropout1d dropout2d dropout3d", FAILS, "cannot drop out everything", "Multiply by zero.",
         lambda c: c.p == 1 and (c.training or c.train)),

    # Reductions
    Form("mean prod sum", FAILS, "ignores the `dtype` of {}", _CAST_FIRST,
         lambda c: c.result.is_floating_point() != c.x.is_floating_point()),
    Form("prod", UNTRACEABLE, "has no {} of integers along a dimension", _CAST_FIRST,
         lambda c: c.dim is not None and not c.x.is_floating_point()),
    Form("cumprod cumsum", UNTRACEABLE, "takes no 64-bit `dtype` for {}", "Leave it out.",
         lambda c: c.dtype == torch.int64),
    Form("cumsum", FAILS, "lowers {} to a convolution with a float32 kernel", _CAST_FIRST,
         lambda c: c.x.dtype == torch.half),
    Form("count_nonzero", FAILS, "takes the result of {} for a float, though it is an integer", "Use `(x != 0).sum()`.",
         lambda c: c.x.is_floating_point()),
    Form("sum", FAILS, "needs a list for the `dim` of {}, which this function of torch's leaves out", "Pass `dim`.",
         lambda c: "dim" in c.given and c.dim is None),
    Form("bincount", WRONG, "gives exactly `minlength` counts", "Pass a `minlength` above every value.",
         only_for_values=lambda c: c.x.max() >= c.minlength),
    Form("amax amin mean prod sum", FAILS, "cannot reduce a dimension of a scalar", "Leave `dim` out.",
         lambda c: c.x.dim() == 0 and c.dim not in (None, [])),
    Form("linalg_vector_norm norm", WRONG, "has no norm of order 0", "Use `(x != 0).sum()`.",
         lambda c: 0 in (c.ord, c.p)),
    Form("linalg_vector_norm norm", WRONG, "gives a norm of zero a gradient of NaN", "Add a small number first.",
         lambda c: 2 in (c.ord, c.p), only_for_values=lambda c: (m.without(c) == 0).any(), only_in_gradient=True),
    Form("argsort", UNTRACEABLE, "has no stable {}", "Use `sort(stable=True)`.", lambda c: c.stable),
    Form(_VARIANCES, FAILS, "needs the `correction` of {} spelled out", "Pass `dim`, or `unbiased=True`.",
         lambda c: c.correction is None),
    Form(_VARIANCES, WRONG, "takes every `correction` of {} other than 0 for 1", "Rescale the result yourself.",
         lambda c: c.correction not in (None, 0, 1), lambda c: m.without(c, correction=1)),
    Form("std_mean var_mean", FAILS, "ignores `keepdim` for the mean of {}", "Call `mean` by itself.",
         lambda c: c.keepdim and c.x.dim() > 1, only_if_used=1),

    # Products, convolutions and norms
    Form("addmm", REFUSED, "needs the operands of a linear layer with a bias to have the same dtype",
         "Cast the weight and the bias to the input's dtype.", m.has_mixed_types),
    Form(_CONVOLUTIONS, REFUSED, "needs the input and the bias of a convolution to have the same dtype",
         "Cast the bias to the input's dtype.", lambda c: c.bias is not None and c.bias.dtype != c.x.dtype),
    Form("convolution", FAILS, "cannot dilate a transposed convolution", "Spread the kernel out with zeros.",
         lambda c: c.transposed and set(c.dilation) != {1}),
    Form("convolution", FAILS, 'needs a setting for each dimension of a convolution, which `"valid"` does not give',
         "Pass `padding=0`, and integers or whole tuples.",
         lambda c: min(len(c.stride), len(c.padding), len(c.dilation)) < c.x.dim() - 2),
    Form("native_batch_norm", FAILS, "has no gradient for a batch norm in evaluation mode",
         "Write it as `(x - mean) * (var + eps).rsqrt() * weight + bias`.",
         lambda c: not c.training, only_in_gradient=True),
    Form("native_layer_norm", FAILS, "gives no statistics for {}", "Use `F.layer_norm`.", only_if_used=1),
    Form(_NORMS, FAILS, "needs both a weight and a bias for {}, or neither", "Pass ones or zeros for the other.",
         lambda c: (c.weight is None) != (c.bias is None)),

    # Pooling, padding and resizing
    Form(f"{_MAX_POOLS} {_AVERAGE_POOLS}", FAILS, "has no default for the `stride` of a pooling",
         "Pass the kernel size as `stride`.", lambda c: not c.stride),
    Form(f"{_MAX_POOLS} {_AVERAGE_POOLS}", FAILS, "keeps a last window that starts in the padding, with `ceil_mode`",
         "Pad the input yourself.", m.drops_last_window),
    Form(_MAX_POOLS, FAILS, "cannot dilate a max pooling", "Use `F.unfold` and `amax`.", m.is_dilated),
    Form("max_pool_with_indices", UNTRACEABLE, "gives no indices for a max pooling", "Use `F.unfold` and `argmax`."),
    Form(_AVERAGE_POOLS, FAILS, "mixes up the sides of an average pooling whose padding differs by dimension",
         "Pad with `F.pad` first.",
         lambda c: c.count_include_pad and any(c.padding) and c.padding != c.padding[:1] * m.pooled_dimensions(c)),
    Form(_AVERAGE_POOLS, WRONG, "ignores the `divisor_override` of {}", "Multiply the mean yourself.",
         lambda c: c.divisor_override is not None, lambda c: m.without(c, divisor_override=None)),
    Form(_ADAPTIVE_POOLS, FAILS, "needs the output size of {} to divide the input's", "Pool with a fixed kernel.",
         m.pools_unevenly),
    Form(_ADAPTIVE_POOLS, FAILS, "needs a batch dimension for {}", "Use `unsqueeze(0)`.",
         lambda c: c.x.dim() != m.pooled_dimensions(c) + 2),
    Form("im2col", FAILS, "needs a batch dimension for `F.unfold`", "Use `unsqueeze(0)`.", lambda c: c.x.dim() != 4),
    Form("reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d replication_pad3d", FAILS,
         "has no gradient for {}", "Join slices with `torch.cat`.", only_in_gradient=True),
    Form("upsample_bilinear2d", FAILS, "resizes the height and the width by one factor in {}",
         "Resize with two matrix products.", m.resizes_unevenly),
    Form("upsample_bilinear2d", WRONG, "derives the factor of {} from the rounded size", "Pass `size`.",
         m.has_inexact_factor, lambda c: m.without(c, scales_h=None, scales_w=None)),
    Form("upsample_bicubic2d", FAILS, "has no `align_corners` for {}", "Leave it off.", lambda c: c.align_corners),

    # Indexing
    Form("index index_put", FAILS, "does not broadcast the index tensors of {}", "Use `torch.broadcast_tensors`.",
         lambda c: not m.has_mask(c) and m.needs_broadcast(c)),
    Form("index index_put", WRONG, "reads a negative number in an index tensor as a huge one, to no defined result",
         "Add the size to it.", lambda c: not m.has_mask(c), only_for_values=m.has_negative_index),
    Form("index_select", FAILS, "drops the dimension if the index of {} is a scalar", "Use `index.view(1)`.",
         lambda c: c.index.dim() == 0),
    Form("scatter scatter_add scatter_reduce", FAILS, "needs the source of {} to have the shape of the index",
         "Slice the source.", lambda c: c.src is not None and c.src.shape != c.index.shape),
    Form("index_put", WRONG, "ignores the `accumulate` of {}", "Use `scatter_add`.",
         lambda c: c.accumulate, lambda c: m.without(c, accumulate=False)),
    Form("index_put", FAILS, "assigns through a mask only if that is the one index, and all get the same value",
         "Use `torch.where`.", lambda c: m.has_mask(c) and (len(c.indices) > 1 or m.has_value_for_each(c))),
    Form("index_fill", FAILS, "takes a negative `dim` of {} for 0", "Count it from the front.",
         lambda c: -c.x.dim() < c.dim < 0),
    Form("index_reduce scatter scatter_reduce", FAILS, "has this reduction of {} only for floats", _CAST_FIRST,
         lambda c: not c.x.is_floating_point() and c.reduce and (c.reduce == "mean" or not c.include_self)),
    Form("take_along_dim", FAILS, "misreads a negative `dim` of {}", "Use `gather`.", lambda c: (c.dim or 0) < 0),
    Form("embedding _embedding_bag _embedding_bag_forward_only", REFUSED, 'reports "Unsupported {} operation"',
         "Set `sparse` and `scale_grad_by_freq` to False.", lambda c: c.sparse or c.scale_grad_by_freq),
    Form("_embedding_bag _embedding_bag_forward_only", FAILS, "has no `padding_idx` for an embedding bag",
         "Use `F.embedding`, and reduce.", lambda c: c.padding_idx >= 0),
    Form("_embedding_bag _embedding_bag_forward_only", FAILS, "needs bags of one constant size",
         "Use `F.embedding`, and reduce.", lambda c: m.has_uneven_bags(c) or c.is_given("offsets")),

    # Recurrent layers. GRUs and plain RNNs reach PopTorch in pieces, and work.
    Form("lstm", FAILS, "has only the LSTM with one layer, one direction, a bias, no dropout and no projection",
         "Stack single layers, and flip the sequence for the other direction.",
         lambda c: len(c.params) != 4 or not c.has_biases or c.num_layers != 1 or c.bidirectional or c.dropout),

    # Losses
    Form("nll_loss_forward nll_loss2d_forward", REFUSED,
         'does not support the parameter "weight" of the NLL and cross-entropy losses',
         'Use `reduction="none"` and weigh the result yourself.', lambda c: c.weight is not None),
    Form("nll_loss_forward", FAILS, "crashes on an NLL or cross-entropy loss without a batch dimension",
         "Use `unsqueeze(0)`.", lambda c: c.x.dim() == 1),
    Form("nll_loss_forward nll_loss2d_forward", WRONG, "gives NaN for a cross entropy with a logit of minus infinity",
         "Mask with a large finite number.", only_for_values=lambda c: c.x.min().isinf()),
    Form("binary_cross_entropy", WRONG, "does not bound the logarithms of {}, and gives NaN for 0 and 1",
         "Use `F.binary_cross_entropy_with_logits`.", only_for_values=lambda c: (c.x * (1 - c.x) == 0).any()),
    Form("cosine_embedding_loss", FAILS, "needs a batch dimension for {}", "Use `unsqueeze(0)`.",
         lambda c: c.x.dim() == 1),
    Form("l1_loss", FAILS, "has no {} of scalars", "Use `(a - b).abs()`.", lambda c: c.x.dim() == c.target.dim() == 0),
    Form("smooth_l1_loss", WRONG, "gives {} a gradient of NaN if `beta` is 0", "Use `F.l1_loss`.",
         lambda c: c.beta == 0, only_in_gradient=True),

    # Random numbers
    Form("random", FAILS, "needs both bounds of {}", "Use `torch.randint`.", lambda c: c.given.get("from") is None),
]
# fmt: on

_NO_HANDLER = Form("", FAILS, "cannot lower {}", _SPELL_OUT)
_BY_OPERATOR: Dict[str, List[Form]] = defaultdict(list)
for _form in FORMS:
    for _operator in _form.operators.split():
        _BY_OPERATOR[_operator].append(_form)


def forms_of(call: Call) -> List[Form]:
    forms = [form for form in _BY_OPERATOR.get(call.name, ()) if form.when(call)]
    return forms if forms or call.name in WORKS else [_NO_HANDLER]

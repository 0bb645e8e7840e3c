"""The module's weights and their mirrors, with the test in the place of the device."""

import torch
from pytorch_lightning._ipu.device.views import overlapping
from pytorch_lightning._ipu.device.weights import Weights
from torch import nn


def test_the_first_use_of_a_weight_or_a_view_fetches_once_and_an_edit_is_noticed():
    layer, fetches = nn.Linear(2, 1), []
    kept = {"view": layer.weight.data}
    weights = Weights(layer, may_overflow=False)
    weights.watch()
    weights.changed_on_device.add("weight")
    weights.mark_stale(lambda: fetches.append(weights.mirrors["weight"].fill_(3)))
    assert (layer.weight.shape, len(fetches)) == ((1, 2), 0)
    assert kept["view"].tolist() == layer.weight.tolist() == [[3, 3]]
    assert len(fetches) == 1

    layer.bias.data.fill_(7)
    weights.refresh()
    assert (weights.edited, weights.mirrors["bias"].item(), type(layer.weight)) == ({"bias"}, 7, nn.Parameter)


def test_tensors_overlap_only_if_they_share_an_element():
    row = torch.zeros(6)
    assert overlapping({"even": row[::2], "odd": row[1::2], "last": row[5:]}) == [("odd", "last")]

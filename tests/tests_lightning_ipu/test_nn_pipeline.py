import copy
import os
import pickle
import re
import subprocess
import sys
from itertools import combinations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_ipu.nn import pipeline


def stack(depth=4):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(3, 3) for _ in range(depth)))


def sized(size, dtype=torch.float32):
    layer = nn.Identity()
    layer.weight = nn.Parameter(torch.zeros(size, dtype=dtype))
    return layer


def placement(layers):
    """Each layer's IPU: a block lasts until the next one."""
    ipu_ids = []
    for layer in layers:
        begun = re.findall(r"BeginBlock\(user_id=None, ipu_id=(\d+)\)", repr(layer._forward_pre_hooks))
        assert len(begun) <= 1
        ipu_ids.append(int(begun[0]) if begun else ipu_ids[-1])
    return ipu_ids


@pytest.mark.parametrize("container", [list, tuple, nn.ModuleList, lambda layers: layers])
def test_counts(container):
    layers = container(stack())
    assert pipeline(layers, [1, 3]) is layers
    assert placement(layers) == [0, 1, 1, 1]


def test_empty_ipus_and_an_offset():
    assert placement(pipeline(stack(), (0, 2, 0, 2), first_ipu=1)) == [2, 2, 4, 4]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=8), st.data())
def test_no_split_has_a_smaller_fullest_ipu(sizes, data):
    ipus = data.draw(st.integers(1, len(sizes)))
    ipu_ids = placement(pipeline([sized(size) for size in sizes], ipus=ipus))
    assert ipu_ids == sorted(ipu_ids)
    assert set(ipu_ids) == set(range(ipus))
    fullest = max(sum(size for size, home in zip(sizes, ipu_ids) if home == ipu) for ipu in range(ipus))
    assert fullest == min(
        max(sum(sizes[start:end]) for start, end in zip((0, *cuts), (*cuts, len(sizes))))
        for cuts in combinations(range(1, len(sizes)), ipus - 1)
    )


@pytest.mark.parametrize(
    ("sizes", "expected"), [([100, 1, 1, 1, 1], [0, 1, 1, 2, 2]), ([0, 0, 0, 0, 0, 0], [0, 0, 1, 1, 2, 2])]
)
def test_the_other_ipus_are_even_too(sizes, expected):
    assert placement(pipeline([sized(size) for size in sizes], ipus=3)) == expected


def test_size_means_bytes():
    layers = [sized(10, torch.float64), *(sized(10, torch.float16) for _ in range(4))]
    assert placement(pipeline(layers, ipus=2)) == [0, 1, 1, 1, 1]


def test_the_model_is_unchanged_outside_an_executor():
    placed, plain, x = pipeline(stack(), ipus=2, recompute=True), stack(), torch.ones(2, 3)
    torch.testing.assert_close(placed.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert torch.equal(placed(x), plain(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_the_placement_and_can_be_placed_again(duplicate):
    original = pipeline(stack(), [1, 3], recompute=True)
    twin = duplicate(original)
    assert placement(twin) == [0, 1, 1, 1]
    twin[0].register_forward_hook(print)
    pipeline(twin, [3, 1])
    assert placement(twin) == [0, 0, 0, 1]
    assert [list(layer._forward_hooks.values()) for layer in twin] == [[print], [], [], []]
    assert placement(original) == [0, 1, 1, 1]


def test_placing_a_parent_replaces_the_placement_inside_it():
    inner = pipeline(stack(), ipus=4)
    pipeline([inner], [1], first_ipu=2)
    assert placement([inner, *inner]) == [2] * 5


def test_a_repeated_layer_stays_on_one_ipu():
    shared, other = stack(2)
    assert placement(pipeline([shared, shared, other], [2, 1])) == [0, 0, 1]
    with pytest.raises(ValueError, match=r"`layers\[1\]` would go on IPU 1.*already on IPU 0"):
        pipeline([shared, shared, other], [1, 2])
    assert placement([shared, other]) == [0, 1]


def test_everything_runs_without_poptorch(tmp_path):
    (tmp_path / "model.pickle").write_bytes(pickle.dumps(pipeline(stack(), ipus=2, recompute=True)))
    script = """
import pickle, sys, torch
from lightning_ipu.nn import SerializedLinear, serialized_cross_entropy
hidden = SerializedLinear(3, 4, factor=2)(pickle.load(open("model.pickle", "rb"))(torch.ones(2, 3)))
serialized_cross_entropy(hidden, torch.ones(5, 4), torch.tensor([0, 4])).backward()
print([name for name in sys.modules if "poptorch" in name or "pytorch_lightning" in name])
"""
    environment = {name: value for name, value in os.environ.items() if name != "POPTORCH_EMULATOR"}
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True) == "[]\n"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, ValueError, "`layers_per_ipu=None` and `ipus=None`.*exactly one"),
        ({"layers_per_ipu": [4], "ipus": 1}, ValueError, "exactly one"),
        ({"layers_per_ipu": [1, 2]}, ValueError, "places 3 layers, but there are 4"),
        ({"layers_per_ipu": [5, -1]}, ValueError, r"`layers_per_ipu\[1\]` is -1"),
        ({"layers_per_ipu": 2}, TypeError, "is 2.*`ipus=` by name"),
        ({"ipus": 5}, ValueError, "`ipus=5`.*at most `ipus=4`"),
        ({"ipus": 0}, ValueError, "`ipus` is 0"),
        ({"ipus": 2, "first_ipu": -1}, ValueError, "`first_ipu` is -1"),
        ({"ipus": 1, "layers": nn.Linear(1, 1)}, TypeError, "is a Linear.*Pass a list"),
        ({"ipus": 1, "layers": []}, ValueError, "is empty"),
        ({"ipus": 1, "layers": [torch.relu]}, TypeError, r"`layers\[0\]` is .*relu.*`nn.Module`"),
        ({"ipus": 1, "layers": [nn.ModuleList()]}, TypeError, "is a ModuleList.*never called"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        pipeline(**{"layers": stack(), **arguments})

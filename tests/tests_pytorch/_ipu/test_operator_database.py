"""Each entry of torch's own operator database is right or clearly refused, in its results and its gradients."""

import random
import sys
import warnings
from collections import Counter
from itertools import islice
from types import SimpleNamespace
from unittest import TestCase, mock

import pytest
import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.strategies import IPUStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map
from torch.utils.data import DataLoader

from tests_pytorch.helpers.ipu import cpu_trainer, ipu_trainer
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)

SAMPLES_OF_EACH = 2
ENTRIES_IN_A_SAMPLE = {"32-true": 30, "16-mixed": 10, "16-true": 10}
LARGEST = {"32-true": torch.inf, "16-mixed": 65504, "16-true": 65504}
TORCH_REFUSES_FLOAT16 = ("Low precision dtypes not supported", "types other than float and", "either float or double")
NO_FUNCTIONS_OF_VALUES = ("empty", "jiterator", "resize", "as_strided.partial_views")
# It inverts a singular product of two matrices. Rounded to float16 that is regular, with another inverse in torch too.
ILL_POSED_IN_16_BITS = "linalg.pinv.singular"


def tensors_in(tree):
    return [each for each in tree_flatten(tree)[0] if isinstance(each, torch.Tensor)]


class Applying(LightningModule):
    """The sample's floats are its weights, and one update of SGD takes their gradients off them.

    ``probes`` has a weight for each element of the results. So these go through the device, and its gradient is them.
    """

    def __init__(self, entry, sample, shapes):
        super().__init__()
        self.function, self.weights = entry.op, nn.ParameterList()
        self.arguments = tree_map(self.as_weight, (sample.input, sample.args, sample.kwargs))
        generator = torch.Generator().manual_seed(0)
        self.probes = nn.ParameterList(torch.rand(shape, generator=generator) + 0.5 for shape in shapes)

    def as_weight(self, item):
        if not (isinstance(item, torch.Tensor) and item.dtype == torch.float):
            return item
        self.weights.append(nn.Parameter(item.detach().clone(), item.requires_grad))
        return self.weights[-1]

    def training_step(self, batch, batch_idx):
        first, args, kwargs = tree_map(lambda each: each.clone() if torch.is_tensor(each) else each, self.arguments)
        results = tensors_in(self.function(first, *args, **kwargs))
        return sum((result.float() * probe).sum() for result, probe in zip(results, self.probes))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


class Kinds(TorchDispatchMode):
    """Notes whether a call draws random numbers, has complex numbers, or a shape that follows from values."""

    is_beyond = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        tags = {torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape}
        has_fixed_shape = op.overloadpacket in (torch.ops.aten.index, torch.ops.aten._ctc_loss)
        self.is_beyond |= not (tags.isdisjoint(op.tags) or has_fixed_shape)
        self.is_beyond |= any(each.is_complex() or each.layout != torch.strided for each in tensors_in((args, result)))
        return result


def trained(make_trainer, entry, sample, shapes):
    model = Applying(entry, sample, shapes)
    make_trainer().fit(model, DataLoader([0]))
    return model.state_dict()


def with_float16_values(item):
    if isinstance(item, torch.Tensor) and item.dtype == torch.float and item.layout == torch.strided:
        return item.detach().half().float().requires_grad_(item.requires_grad)
    return item


def cases(entry, precision):
    """Samples with finite results on the CPU, spread over all that the entry has."""
    torch.manual_seed(0)
    samples = list(islice(entry.sample_inputs("cpu", torch.float, requires_grad=entry.supports_autograd), 200))
    random.Random(0).shuffle(samples)
    for sample in samples[: 4 * SAMPLES_OF_EACH]:
        if precision != "32-true":
            sample.input, sample.args, sample.kwargs = tree_map(
                with_float16_values, (sample.input, sample.args, sample.kwargs)
            )
        try:
            with Kinds() as kinds:
                results = tensors_in(entry.op(*tree_map(copied, (sample.input, *sample.args)), **sample.kwargs))
            shapes = [result.shape for result in results]
            if kinds.is_beyond or not any(map(torch.numel, results)):
                continue
            expected = trained(cpu_trainer, entry, sample, shapes)
        except (RuntimeError, TypeError, ValueError):
            continue
        if all((each.abs() < LARGEST[precision]).all() for each in expected.values()):
            yield sample, shapes, expected


def copied(item):
    return item.detach().clone() if isinstance(item, torch.Tensor) else item


def assert_close_in_16_bits(actual, expected):
    """An element that is the small difference of large ones is judged by the largest of its tensor."""
    for name, wanted in expected.items():
        size = max(1.0, wanted.abs().max().item()) if wanted.numel() else 1.0
        torch.testing.assert_close(actual[name].float(), wanted, atol=2e-2 * size, rtol=0)


def outcome(entry, sample, shapes, expected, precision, whole_step):
    make_trainer = lambda: ipu_trainer(strategy=IPUStrategy(whole_step=whole_step), precision=precision)
    try:
        actual = trained(make_trainer, entry, sample, shapes)
        if precision == "32-true":
            torch.testing.assert_close(actual, expected, atol=2e-3, rtol=2e-3)
        else:
            assert_close_in_16_bits(actual, expected)
    except MisconfigurationException:
        return "refused"
    except Exception as error:
        if any(words in str(error) for words in TORCH_REFUSES_FLOAT16):
            return "refused"
        return f"wrong: {type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return "right"


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:.*(deprecated|reduction|beta|dropout|options)")
@pytest.mark.parametrize("precision", ENTRIES_IN_A_SAMPLE)
def test_no_entry_is_wrong_and_most_are_right(precision, request, monkeypatch):
    # Torch's test classes come with the database, and take their base from a package that nothing else here needs.
    monkeypatch.setitem(sys.modules, "expecttest", SimpleNamespace(TestCase=TestCase, ACCEPT=False))
    # The import would forbid any later test to set a flag of torch's backends.
    with warnings.catch_warnings(), mock.patch("torch.backends.disable_global_flags"):
        from torch.testing._internal.common_methods_invocations import op_db

    named = {f"{entry.name}.{entry.variant_test_name}".rstrip("."): entry for entry in op_db}
    names = [name for name, entry in named.items() if torch.float in entry.supported_dtypes("cpu")]
    names = [name for name in names if not any(part in name for part in NO_FUNCTIONS_OF_VALUES)]
    names = [name for name in names if precision == "32-true" or name != ILL_POSED_IN_16_BITS]
    is_whole = request.config.getoption("--all-operators", False)
    outcomes = {"native": {}, "whole step": {}}
    for name in names if is_whole else random.Random(0).sample(names, ENTRIES_IN_A_SAMPLE[precision]):
        found = list(islice(cases(named[name], precision), SAMPLES_OF_EACH))
        for path in outcomes if found else ():
            each = {outcome(named[name], *case, precision, whole_step=path != "native") for case in found}
            outcomes[path][name] = max(each, key=lambda text: (text.startswith("wrong"), text == "refused"))

    for path, results in outcomes.items():
        counts = Counter(text.partition(":")[0] for text in results.values())
        print(
            f"\n{precision}, {path}: {dict(counts)}, refused:",
            *(name for name in results if results[name] == "refused"),
        )
    wrong = [f"{name}, {path}: {text}" for path in outcomes for name, text in outcomes[path].items() if "wrong" in text]
    assert not wrong, "\n".join(wrong)
    for results in outcomes.values():
        assert [*results.values()].count("right") >= (0.9 if is_whole else 0.75) * len(results)

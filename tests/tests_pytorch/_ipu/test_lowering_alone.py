"""The lowered graph, interpreted on the CPU, against plain torch."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning._ipu.lowering import lower
from pytorch_lightning._ipu.lowering.interpreter import Interpreter
from pytorch_lightning._ipu.lowering.stages import by_blocks
from torch import nn

from tests_pytorch.helpers.tape import HostTape

FORMS = {
    "std": lambda x: x.std(1),
    "tril": lambda x: x.tril(-1),
    "gather": lambda x: x.gather(0, torch.tensor([[3, 0], [1, 1]])),
    "pooling": lambda x: F.max_pool2d(x[None], 2),
    "sorting": lambda x: x.sort(descending=True).values,
}


def lowered(function, layer, inputs):
    tape = HostTape(layer)
    step, value = tape.record(lambda inputs: function(layer(inputs)), inputs)
    wishes = SimpleNamespace(loss=None, outputs=[value], writes={}, roots=lambda: [value])
    return step, lower.lower(wishes, (), lower.WeightTerms(()), fuses_norms=False)


@pytest.mark.parametrize("name", FORMS)
def test_the_core_gives_torchs_result(name):
    layer, inputs = nn.Linear(3, 4), torch.randn(4, 3)
    step, code = lowered(FORMS[name], layer, inputs)
    interpreter = Interpreter(layer.state_dict(), lambda term: step.known[term.args[0]], torch.device("cpu"))
    interpreter.run(by_blocks([code], is_pipelined=False, may_add_stages=False), lambda variant: None, code.outputs)
    torch.testing.assert_close(interpreter.tensor(code.outputs[0]), FORMS[name](layer(inputs)))


def test_all_that_cannot_be_lowered_comes_in_one_message():
    with pytest.raises(lower.CannotLower, match=r"(?s)svdvals.*test_lowering_alone.py.*eigvalsh"):
        lowered(lambda x: torch.linalg.svdvals(x) + torch.linalg.eigvalsh(x), nn.Linear(3, 4), torch.randn(4, 3))

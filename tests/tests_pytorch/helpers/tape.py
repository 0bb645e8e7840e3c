"""A tape with no device behind it: the host computes whatever is read."""

from pytorch_lightning._ipu.tape.recorder import Recorder
from pytorch_lightning._ipu.tape.step import Step


class HostTape:
    def __init__(self, module):
        self.tensors = dict(module.named_parameters())
        self.names = {id(tensor): name for name, tensor in self.tensors.items()}
        self.recorder = Recorder(self, "32-true")

    def record(self, function, *inputs):
        """The step, and the value of the function's result."""
        step = Step(self, inputs, None)
        self.recorder.tracker.begin(step, {}, writes_weights=False)
        with self.recorder.recording():
            return step, self.recorder.template(function(*inputs))

    def supply(self, step, wanted):
        pass

    def weight(self, step, name):
        return self.tensors[name].detach()

    def note_use(self, tensor):
        pass

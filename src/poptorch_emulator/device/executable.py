"""A compiled program, and how one call runs it: device iterations, accumulation steps, replicas."""

import itertools
import time
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Container, Dict, Iterator, List, Optional, Sequence, Tuple

import torch
from torch import Tensor

from ..enums import CommGroupType
from ..errors import Error
from ..popart_options import scales_loss_automatically
from ..traffic import count, count_call
from . import overflow
from .anchors import Anchors
from .codegen import draws_random_numbers, generate
from .dtypes import to_device, visible_dtype
from .gradients import Accumulator
from .half import round_nearest, round_stochastically
from .heap import Heap, allocate, free, note_freed
from .host_call import SUM_OF_REPLICAS
from .hyperparameters import Hyperparameters
from .lowering import Lowered
from .native import native
from .optimizer import DeviceOptimizer
from .outputs import ConstantStream, OutputStream, check_period
from .weights import DeviceWeights

if TYPE_CHECKING:
    from ..options import Options

_NUMBERS = itertools.count()


class Executable:
    def __init__(
        self,
        lowered: Lowered,
        constant_outputs: Sequence[int],
        options: "Options",
        host_weights: Dict[str, Tensor],
        wide_weights: Dict[str, Tensor],
        hyperparameters: Optional[Hyperparameters],
        group_of: Dict[str, int],
        sliced: Container[str],
    ) -> None:
        graph, popart = lowered.graph, options._Popart.options
        heap = Heap()
        self._program, self._number = generate(graph, heap), next(_NUMBERS)
        self._exchanges = any(node.op is SUM_OF_REPLICAS for node in graph.nodes)
        self._iterations, self._replicas = options.device_iterations, options.replication_factor
        self._steps = options.Training.gradient_accumulation
        self._feeds = _input_group_of_each_replica(options)
        self._synthetic = bool(popart.get("syntheticDataMode"))
        self._traps_errors = bool(popart.get("enableFloatingPointChecks"))

        written = graph.written_storages()
        # After a push of some buffers, or a call that has raised, the executor takes the host's weights to be current.
        keeps_upload = self._traps_errors or popart.get("updatableNamedBuffers") is not None
        self.weights = DeviceWeights(lowered, host_weights, wide_weights, self._replicas, keeps_upload)
        self._arguments = [list(weights.values()) for weights in self.weights.of_replica]
        inputs = graph.inputs[:-1] if hyperparameters else graph.inputs
        self._written_inputs = [index for index, value in enumerate(inputs) if value.storage in written]
        restrided = {node.reads[0].storage for node in graph.nodes if node.name == "as_strided"}
        # An `as_strided` has the traced storage offset baked in, and a micro-batch is a view with another.
        self._copied_inputs = [index for index, value in enumerate(inputs) if value.storage in written | restrided]
        self._output_count = len(graph.outputs) - len(lowered.trained)
        changing = {value.storage for value in graph.weights.values()}
        self._copied_outputs = [i for i, v in enumerate(graph.outputs[: self._output_count]) if v.storage in changing]

        self.anchors = Anchors(options, self.weights.used, lowered.trained)
        modes = [(options.output_mode, options.output_return_period)] * self._output_count + self.anchors.modes
        for mode, period in modes:
            check_period(mode, period, self._iterations)
        self._streams = [
            (ConstantStream if index in constant_outputs else OutputStream, mode, period)
            for index, (mode, period) in enumerate(modes)
        ]

        stochastic = bool(popart.get("enableStochasticRounding"))
        self._is_random = stochastic or draws_random_numbers(graph)
        self._process = options.Distributed.processId
        self._seed, self._random_calls = time.time_ns() % 2**32, 0
        self._has_run = False
        self.optimizer: Optional[DeviceOptimizer] = None
        if hyperparameters is not None:
            self._accumulator = Accumulator(options, hyperparameters.fixed["accum_type"])
            self.optimizer = DeviceOptimizer(
                hyperparameters,
                {name: self.weights.of_replica[0][name] for name in lowered.trained},
                wide_weights,
                group_of,
                self._accumulator.divisor,
                self._steps > 1,
                sliced,
                scales_loss_automatically(options),
                round_stochastically if stochastic else round_nearest,
                heap,
            )

    @property
    def rng_state(self) -> List[int]:
        """The seed, then each replica's state: here, the number of calls since the seed was set."""
        seed = self._seed if self._is_random or not self._has_run else 0  # PopART keeps none that it does not need
        return [seed, *[self._random_calls] * self._replicas]

    @rng_state.setter
    def rng_state(self, numbers: List[int]) -> None:
        self._seed, *state = numbers
        if len(state) not in (0, self._replicas):
            raise Error(
                f"Got an rngState of size {len(state)}, where this device has {self._replicas}: it comes from another"
                " kind or number of IPUs. Set `rng_state = [seed]` instead."
            )
        self._random_calls, self._has_run = state[0] if state else 0, False

    @native
    def unload(self) -> None:
        """A detached device holds nothing. Call ``load``, and then ``push``, before any other use."""
        free(self.weights.tensors())
        if self.optimizer is not None:
            self.optimizer.drop_state()

    @native
    def load(self) -> None:
        note_freed(sum(tensor.numel() * tensor.element_size() for tensor in self.weights.tensors()))  # to make room
        allocate(self.weights.tensors())
        if self.optimizer is not None:
            self.optimizer.reset_to_upload()

    @native
    def push(self, host_weights: Dict[str, Tensor]) -> None:
        """PopART sends all its variables together, so the optimizer goes back to the state last read or written."""
        self.weights.push(host_weights)
        if self.optimizer is not None:
            self.optimizer.reset_to_upload()

    @native
    def write_optimizer_state(self, state: Dict[str, Tensor], scalars: Dict[str, Tensor]) -> None:
        """Likewise, the weights go back to those last pulled or pushed."""
        assert self.optimizer is not None
        self.optimizer.write_state(state, scalars)
        self.weights.reset_to_upload()

    @native
    def run(self, host_inputs: Sequence[Tensor]) -> List[Tensor]:
        """One call: returns the outputs, then the anchored tensors."""
        count_call(self._number)
        self._has_run = True
        streams = [stream(mode, period, self._replicas) for stream, mode, period in self._streams]
        groups = max(self._feeds) + 1
        parts = self._iterations * self._steps * groups
        if self.optimizer is not None:
            self._accumulator.clear()  # the last call may have failed
        random_numbers = self._own_random_numbers() if self._is_random else nullcontext()
        with torch.inference_mode(), overflow.checked(self._traps_errors), random_numbers:
            pieces = [self._receive(tensor, parts) for tensor in host_inputs]
            changed: List[Tuple[int, int, Tensor]] = []
            for iteration in range(self._iterations):
                extra = [] if self.optimizer is None else [torch.scalar_tensor(self.optimizer.loss_scale)]
                for step in range(iteration * self._steps, (iteration + 1) * self._steps):
                    positions = [step * groups + feed for feed in self._feeds]
                    inputs = [self._own_inputs(pieces, position) for position in positions]
                    runs: Any = map(self._program, (each + extra for each in inputs), self._arguments)
                    for replica, results in enumerate(_side_by_side(list(runs)) if self._exchanges else runs):
                        self._take_results(results, extra, streams, iteration, replica)
                        changed += [(i, positions[replica], inputs[replica][i]) for i in self._written_inputs]
                        results.clear()  # or these gradients would live through the next micro-batch
                if self.optimizer is not None:
                    self._update(self.optimizer, streams, iteration)
        for index, position, tensor in changed:
            _split(host_inputs[index].data, parts)[position].copy_(tensor)
        results = [stream.result() for stream in streams]
        return [torch.zeros_like(result) for result in results] if self._synthetic else results

    def _receive(self, tensor: Tensor, parts: int) -> Sequence[Tensor]:
        on_device = to_device(tensor.detach() if tensor.requires_grad else tensor)
        if self._synthetic:
            return _split(torch.randn(tensor.shape).to(on_device.dtype) * tensor.is_floating_point(), parts)
        width = 4 if visible_dtype(on_device.dtype) == torch.int32 else on_device.element_size()
        count("input_bytes", tensor.numel() * width)
        return _split(on_device, parts)

    def _own_inputs(self, pieces: List[Sequence[Tensor]], position: int) -> List[Tensor]:
        inputs = [piece[position] for piece in pieces]
        for index in self._copied_inputs:
            inputs[index] = inputs[index].clone()
        return inputs

    def _take_results(
        self, results: List[Tensor], extra: List[Tensor], streams: List[OutputStream], iteration: int, replica: int
    ) -> None:
        if self._traps_errors and not all(result.float().isfinite().all() for result in results):
            raise Error("Floating point exception: a result or a gradient is infinite or not a number.")
        for index in self._copied_outputs:
            results[index] = results[index].clone()
        for stream, result in zip(streams, results[: self._output_count]):
            stream.add(result, iteration, replica)
        gradients = results[self._output_count :]
        if self.optimizer is not None:
            self._accumulator.add(gradients)
        if self.anchors.modes:
            weights = self.weights.of_replica[replica]
            self.anchors.after_micro_batch(streams[self._output_count :], weights, gradients, extra, iteration, replica)

    def _update(self, optimizer: DeviceOptimizer, streams: List[OutputStream], iteration: int) -> None:
        optimizer.update(self._accumulator.reduce())
        count("updates")
        if self.anchors.modes:
            self.anchors.after_update(streams[self._output_count :], self.weights.of_replica[0], iteration)

    @contextmanager
    def _own_random_numbers(self) -> Iterator[None]:
        generator = torch.default_generator
        host_state = generator.get_state()
        generator.manual_seed(hash((self._seed, self._random_calls, self._process)) % 2**63)
        self._random_calls += 1
        try:
            yield
        finally:
            generator.set_state(host_state)


def _side_by_side(runs: List[Any]) -> List[List[Tensor]]:
    """Each replica's run stops at a reduction, until all have come so far."""
    results: List[List[Tensor]] = []
    total: Optional[Tensor] = None
    while not results:
        parts = []
        for run in runs:
            try:
                parts.append(run.send(None if total is None else [total.clone()]))
            except StopIteration as end:
                results.append(end.value)
        if parts:
            total = sum(parts[1:], parts[0])
            count("reductions", len(parts) > 1)
    return results


def _split(tensor: Tensor, parts: int) -> Sequence[Tensor]:
    return (tensor,) if parts == 1 else tensor.chunk(parts)


def _input_group_of_each_replica(options: "Options") -> List[int]:
    replicas, size = options.replication_factor, options.input_group_size
    if options.input_cgt == CommGroupType.Orthogonal:
        return [replica % (replicas // size) for replica in range(replicas)]
    return [replica // size for replica in range(replicas)]

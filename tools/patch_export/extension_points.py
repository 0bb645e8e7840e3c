"""The edits that let a strategy own accumulation, the optimization of a batch, and the preparation of loaders."""

from . import PACKAGE
from .edits import Edit, before_line, in_place_of

_STRATEGY = f"{PACKAGE}/strategies/strategy.py"
_EPOCH_LOOP = f"{PACKAGE}/loops/training_epoch_loop.py"
_AUTOMATIC = f"{PACKAGE}/loops/optimization/automatic.py"


def _add_to_strategy(members: str) -> Edit:
    return before_line(_STRATEGY, "def lightning_module_state_dict(", f"{members}\n")


ACCUMULATION = [
    _add_to_strategy('''\
    @property
    def batches_per_update(self) -> int:
        """The number of training batches whose gradients one update of the weights takes."""
        assert self.lightning_module is not None
        return self.lightning_module.trainer.accumulate_grad_batches

    @property
    def batches_per_step(self) -> int:
        """The number of training batches for which ``global_step`` moves once. A step may make several updates."""
        return self.batches_per_update

    def ends_accumulation(self, batches: int) -> bool:
        """Whether the optimizer steps once so many batches of the epoch have been seen."""
        return batches % self.batches_per_step == 0
'''),
    in_place_of(
        _EPOCH_LOOP,
        "self.batch_progress.current.ready % self.trainer.accumulate_grad_batches == 0",
        "self.trainer.strategy.ends_accumulation(self.batch_progress.current.ready)",
    ),
    in_place_of(_EPOCH_LOOP, "/ trainer.accumulate_grad_batches", "/ trainer.strategy.batches_per_step"),
    in_place_of(_AUTOMATIC, "% self.trainer.accumulate_grad_batches", "% self.trainer.strategy.batches_per_update"),
    in_place_of(
        _AUTOMATIC,
        "from_training_step_output(training_step_output, trainer.accumulate_grad_batches)",
        "from_training_step_output(\n            training_step_output, trainer.strategy.batches_per_update\n        )",
    ),
    in_place_of(f"{PACKAGE}/trainer/trainer.py", "/ self.accumulate_grad_batches", "/ self.strategy.batches_per_step"),
]

OPTIMIZATION = [
    _add_to_strategy('''\
    def optimize_batch(self, optimize: Callable[[], Any], kwargs: dict) -> Any:
        """Runs ``training_step``, the backward pass and the optimizer for one batch.

        Override this for a device that derives the gradients and updates the weights itself.

        Args:
            optimize: Does all of that, with the hooks in between.
            kwargs: The arguments that it is going to give to ``training_step``.

        Returns:
            The outputs for ``on_train_batch_end``.

        """
        return optimize()
'''),
    before_line(_EPOCH_LOOP, "from typing import", "from functools import partial\n"),
    in_place_of(
        _EPOCH_LOOP,
        "batch_output = self.automatic_optimization.run(trainer.optimizers[0], batch_idx, kwargs)",
        "optimize = partial(self.automatic_optimization.run, trainer.optimizers[0], batch_idx, kwargs)",
    ),
    Edit(
        _EPOCH_LOOP,
        "the call of `manual_optimization.run`",
        r"^( *)    batch_output = self\.manual_optimization\.run\(kwargs\)$",
        lambda match: (
            f"{match[1]}    optimize = partial(self.manual_optimization.run, kwargs)\n"
            f"{match[1]}batch_output = trainer.strategy.optimize_batch(optimize, kwargs)"
        ),
    ),
]

LOADERS = [
    in_place_of(_STRATEGY, "states import TrainerFn", "states import RunningStage, TrainerFn"),
    _add_to_strategy('''\
    def select_dataloaders(self, dataloaders: Any, stage: RunningStage) -> Any:
        """Gets all that a dataloader hook has returned, and gives what the loop is to read in its place."""
        return dataloaders

    def prepare_dataloader(self, dataloader: object, prepare: Callable[[object], object]) -> object:
        """``prepare`` gives the loader a distributed sampler. A strategy that shards by itself leaves it out."""
        return prepare(dataloader)
'''),
    *(
        in_place_of(
            f"{PACKAGE}/loops/{loop}_loop.py",
            "= _request_dataloader(source)",
            f"= trainer.strategy.select_dataloaders(_request_dataloader(source), {stage})",
        )
        for loop, stage in (
            ("fit", "RunningStage.TRAINING"),
            ("evaluation", "stage"),
            ("prediction", "RunningStage.PREDICTING"),
        )
    ),
    in_place_of(
        f"{PACKAGE}/trainer/connectors/data_connector.py",
        "trainer._data_connector._prepare_dataloader(dataloader, shuffle=is_shuffled, mode=stage)",
        "trainer.strategy.prepare_dataloader(\n        dataloader,"
        " lambda each: trainer._data_connector._prepare_dataloader(each, shuffle=is_shuffled, mode=stage)\n"
        "    )",
    ),
]

"""Adds the strategy's extension points, for the length of a run, to a Lightning that lacks them.

Upstream, earlier patches of the series put them into Lightning itself, so the export leaves this file out. The private
names that it uses are in the tables of ``internals.py``.
"""

from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Callable, Iterator, List

from ...callbacks import RichProgressBar
from ...strategies.strategy import Strategy
from ...trainer.states import RunningStage
from ..base.patching import replaced, shadowed, wrapped
from .internals import loop_of, private

if TYPE_CHECKING:
    from ... import Trainer


@contextmanager
def extension_points(trainer: "Trainer", stages: List[RunningStage]) -> Iterator[None]:
    """Has Lightning ask the strategy about accumulation, the optimization of a batch, and the loaders."""
    strategy: Any = trainer.strategy
    with ExitStack() as stack:
        if not hasattr(Strategy, "batches_per_update"):
            _follow_accumulation(trainer, strategy, stack)
        if not hasattr(Strategy, "optimize_batch"):
            loop = trainer.fit_loop.epoch_loop
            for part in (loop.automatic_optimization, loop.manual_optimization):
                stack.enter_context(shadowed(part, run=partial(_optimize_batch, strategy, part.run)))
        if not hasattr(Strategy, "select_dataloaders"):
            _follow_loaders(trainer, strategy, stages, stack)
        bar = trainer.progress_bar_callback
        if isinstance(bar, RichProgressBar):
            stack.enter_context(shadowed(bar, _update=partial(_set_rich_count, bar, bar._update)))
        yield


def _set_rich_count(bar: Any, stock: Callable, task: Any, current: int, *args: Any, **kwargs: Any) -> None:
    """Gives a rich progress bar its count. Lightning 2.3 adds one for each update, and so misses skipped batches."""
    stock(task, current, *args, **kwargs)
    if bar.progress is not None and bar.is_enabled and task is not None:
        bar.progress.update(task, completed=current)


def _optimize_batch(strategy: Any, stock: Callable, *args: Any) -> Any:
    """Hands a loop's ``run`` to the strategy. Its last argument holds the arguments of the step."""
    return strategy.optimize_batch(partial(stock, *args), args[-1])


def _follow_accumulation(trainer: "Trainer", strategy: Any, stack: ExitStack) -> None:
    """Makes ``zero_grad``, the loss's divisor and the count of steps follow the strategy, not the Trainer's flag."""
    loop: Any = trainer.fit_loop.epoch_loop
    automatic = loop.automatic_optimization
    make_zero_grad, wrap_result = automatic._make_zero_grad_fn, automatic.output_result_cls.from_training_step_output

    def _make_zero_grad_fn(*args: Any) -> Any:
        with replaced(trainer, "accumulate_grad_batches", strategy.batches_per_update):
            return make_zero_grad(*args)

    def counting_calls(stock: Any) -> property:
        def estimated_stepping_batches(any_trainer: "Trainer") -> Any:
            estimate = stock.fget(any_trainer)  # it may load the data
            if not hasattr(any_trainer.strategy, "batches_per_step"):
                return estimate
            with replaced(any_trainer, "accumulate_grad_batches", any_trainer.strategy.batches_per_step):
                return stock.fget(any_trainer)

        return property(estimated_stepping_batches, doc=stock.__doc__)

    results = SimpleNamespace(
        from_training_step_output=lambda result, _: wrap_result(result, strategy.batches_per_update)
    )
    is_done = lambda: strategy.ends_accumulation(loop.batch_progress.current.ready)
    stack.enter_context(shadowed(automatic, _make_zero_grad_fn=_make_zero_grad_fn, output_result_cls=results))
    stack.enter_context(shadowed(loop, _accumulated_batches_reached=is_done))
    stack.enter_context(wrapped(private("trainer", "Trainer"), "estimated_stepping_batches", counting_calls))


def _follow_loaders(trainer: "Trainer", strategy: Any, stages: List[RunningStage], stack: ExitStack) -> None:
    """Lets the strategy see each stage's loaders when they are requested, and prepare each of them."""
    connector = trainer._data_connector
    prepare = connector._prepare_dataloader

    def _prepare_dataloader(loader: Any, **settings: Any) -> Any:
        return strategy.prepare_dataloader(loader, partial(prepare, **settings))

    def requested(request: Callable[[], Any], stage: RunningStage) -> Any:
        return strategy.select_dataloaders(request(), stage)

    stack.enter_context(shadowed(connector, _prepare_dataloader=_prepare_dataloader))
    for stage in stages:
        source = loop_of(trainer, stage)._data_source
        stack.enter_context(shadowed(source, dataloader=partial(requested, source.dataloader, stage)))

"""Every private name of Lightning's that the IPU support uses, behind functions that say what each is for."""

import math
import threading
from contextlib import ExitStack, contextmanager
from copy import copy, deepcopy
from functools import partial
from importlib import import_module
from operator import attrgetter
from typing import (
    TYPE_CHECKING,
    Any,
    Callable,
    ContextManager,
    Dict,
    Iterator,
    List,
    Mapping,
    NoReturn,
    Optional,
    Sequence,
    Tuple,
)

import torch
from torchmetrics import SumMetric

from ... import callbacks
from ...strategies.launchers.launcher import _Launcher
from ...trainer.states import RunningStage
from ...utilities.combined_loader import CombinedLoader
from ...utilities.exceptions import MisconfigurationException
from ...utilities.model_helpers import is_overridden
from ..base import private as torch_private
from ..base.patching import replaced, shadowed
from ..base.trust import trusted

if TYPE_CHECKING:
    from ... import LightningModule, Trainer

Launcher = _Launcher
ROOT = __name__.rsplit(".", 3)[0]
#: The tables that begin with ``_NEEDED`` list what :func:`require_names` looks for at the start of a run.
_NEEDED = {
    "callbacks": ["RichProgressBar._update"],
    "core.module": ["LightningModule._on_before_batch_transfer", "LightningModule._apply_batch_transfer_handler"],
    "overrides.distributed": ["_IndexBatchSamplerWrapper"],
    "strategies.launchers.launcher": ["_Launcher"],
    "trainer.connectors.data_connector": [
        "_DataConnector._prepare_dataloader",
        "_DataLoaderSource.dataloader",
        "_auto_add_worker_init_fn",
    ],
    "tuner.lr_finder": ["_LRCallback"],
    "utilities.exceptions": ["_TunerExitException"],
}
_NEEDED_ON_TRAINER = [
    "_accelerator_connector._layer_sync",
    "_accelerator_connector.use_distributed_sampler",
    "_data_connector",
    "_detect_anomaly",
    "_logger_connector._first_loop_iter",
    "_results",
    "_logger_connector.update_eval_step_metrics",
    "fit_loop._combined_loader",
    "fit_loop._data_fetcher",
    "fit_loop._data_source",
    "fit_loop._should_accumulate",
    "fit_loop.epoch_loop._accumulated_batches_reached",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop._build_kwargs",
    "fit_loop.epoch_loop._num_ready_batches_reached",
    "fit_loop.epoch_loop.automatic_optimization._make_zero_grad_fn",
    "fit_loop.epoch_loop.automatic_optimization._skip_backward",
    "lightning_module._current_fx_name",
    "lightning_module._trainer",
    "predict_loop._predict_step",
    "predict_loop._predictions",
    "strategy._accelerator",
    "strategy._precision_plugin",
    "validate_loop._evaluation_step",
    "validate_loop._max_batches",
    "validate_loop._seen_batches_per_dataloader",
    "validate_loop._store_dataloader_outputs",
]
_NEEDED_ON_LOADER = ["_mode"]
_NEEDED_ON_CHECKPOINT = ["_every_n_train_steps", "_last_global_step_saved", "_train_time_interval"]
_NEEDED_ON_METRIC = ["_defaults", "_forward_cache", "_update_count"]
#: What a loop calls for each batch, and when a loader has ended.
PREDICTION_METHODS = "_predict_step", "on_run_end"
EVALUATION_METHODS = "_evaluation_step", "_store_dataloader_outputs"

# While Lightning asks for a loader, it patches `DataLoader` for the whole process. Two threads undo each other's patch.
_LOADER_REQUEST = threading.RLock()


def private(module: str, name: str) -> Any:
    """Returns a member of one of Lightning's modules, whose path is given without the root package."""
    return attrgetter(name)(import_module(f"{ROOT}.{module}"))


def _exists(look_up: Callable[..., Any], *args: Any) -> bool:
    try:
        look_up(*args)
    except (ImportError, AttributeError):
        return False
    return True


def _lacking(example: Any, names: List[str]) -> List[str]:
    return [f"{type(example).__name__}.{name}" for name in names if not _exists(attrgetter(name), example)]


def _lacking_on_checkpoint(callback: Any) -> List[str]:
    return _lacking(callback, _NEEDED_ON_CHECKPOINT) if isinstance(callback, callbacks.ModelCheckpoint) else []


def require_names(trainer: Any = None) -> None:
    """Refuses a torch or a Lightning that lacks a private name. With a Trainer, it also checks instances."""
    if torch_private.MISSING:
        raise MisconfigurationException(
            f"IPU support does not work with torch {torch.__version__}, which lacks {', '.join(torch_private.MISSING)}."
            " Install a torch from 2.0 to 2.13, or a newer pytorch-lightning-ipu."
        )
    missing = [
        f"{path}.{name}" for path, names in _NEEDED.items() for name in names if not _exists(private, path, name)
    ]
    if trainer is not None:
        missing += _lacking(trainer, _NEEDED_ON_TRAINER) + _lacking(CombinedLoader([[]]), _NEEDED_ON_LOADER)
        missing += _lacking(SumMetric(), _NEEDED_ON_METRIC)
        missing += [name for each in trainer.checkpoint_callbacks for name in _lacking_on_checkpoint(each)]
    if missing:
        raise MisconfigurationException(
            f"IPU support does not work with {ROOT} {import_module(ROOT).__version__}, which lacks"
            f" {', '.join(missing)}. Install a Lightning from 2.3 to 2.6, or a newer pytorch-lightning-ipu."
        )


def brings_accelerator(strategy: Any) -> bool:
    return strategy._accelerator is not None


def own_precision_plugin(strategy: Any) -> Any:
    return strategy._precision_plugin


def set_own_precision_plugin(strategy: Any, plugin: Any) -> None:
    strategy._precision_plugin = plugin


def attached_trainer(module: Any) -> Any:
    return None if module is None else module._trainer


def wants_sharded_data(trainer: "Trainer") -> bool:
    return trainer._accelerator_connector.use_distributed_sampler


def syncs_batch_norm(trainer: "Trainer") -> bool:
    return trainer._accelerator_connector._layer_sync is not None


def detects_anomalies(trainer: "Trainer") -> bool:
    return trainer._detect_anomaly


def overrides_any(trainer: "Trainer", hooks: Sequence[str]) -> bool:
    """Tells whether the module or the data module overrides one of these hooks."""
    holders = [each for each in (trainer.lightning_module, trainer.datamodule) if each is not None]  # type: ignore
    return any(is_overridden(hook, holder) for hook in hooks for holder in holders)


def skips_backward(trainer: "Trainer") -> bool:
    """Tells whether no update follows the steps, as when ``StochasticWeightAveraging`` updates batch norm."""
    return trainer.fit_loop.epoch_loop.automatic_optimization._skip_backward


def with_cached_signature(trainer: "Trainer") -> ContextManager:
    """Returns a context, for one epoch, in which Lightning does not inspect ``training_step`` for each batch."""
    loop = trainer.fit_loop.epoch_loop
    takes_index = "batch_idx" in type(loop)._build_kwargs(loop, {}, None, 0)  # type: ignore[arg-type]

    def build_kwargs(kwargs: Dict[str, Any], batch: Any, batch_idx: int) -> Dict[str, Any]:
        kwargs.update({"batch": batch, "batch_idx": batch_idx} if takes_index else {"batch": batch})
        return kwargs

    return shadowed(loop, _build_kwargs=build_kwargs)


def is_accumulating(trainer: "Trainer") -> bool:
    return trainer.fit_loop._should_accumulate()


def is_last_training_batch(trainer: "Trainer") -> bool:
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def _update_progress(trainer: "Trainer") -> Any:
    """Returns the counter from which Lightning derives ``global_step``."""
    loop = trainer.fit_loop.epoch_loop
    if trainer.lightning_module.automatic_optimization:
        return loop.automatic_optimization.optim_progress.optimizer.step
    return loop.manual_optimization.optim_step_progress


def count_updates(trainer: "Trainer") -> int:
    return _update_progress(trainer).total.completed


def count_optimizer_step(trainer: "Trainer") -> None:
    """Moves ``global_step``."""
    progress = _update_progress(trainer)
    if progress.total.ready == progress.total.completed:
        progress.increment_ready()
    progress.increment_completed()


def with_draft_of_update_count(trainer: "Trainer") -> ContextManager:
    """Returns a context in which Lightning counts optimizer steps on a copy, which is then dropped."""
    loop, progress = trainer.fit_loop.epoch_loop, _update_progress(trainer)
    draft = type(progress)(total=copy(progress.total), current=copy(progress.current))
    if trainer.lightning_module.automatic_optimization:
        return shadowed(loop.automatic_optimization.optim_progress.optimizer, step=draft)
    return shadowed(loop.manual_optimization, optim_step_progress=draft)


def count_whole_batch(trainer: "Trainer", progress: Any, batch: Any, dataloader_idx: Optional[int]) -> None:
    """Leaves the counts and the logging as Lightning's loop would after a batch that no hook listens to."""
    if not trainer.predicting:
        trainer._logger_connector.on_batch_start(batch, dataloader_idx)
    for counts in (progress.total, progress.current):
        counts.ready += 1
        counts.started += 1
        counts.processed += 1
        counts.completed += 1


def begin_counting_batch(trainer: "Trainer", progress: Any, batch: Any) -> None:
    """Leaves the counts and the logging as Lightning's loop would just before a training batch's step."""
    trainer._logger_connector.on_batch_start(batch)
    progress.increment_ready()
    progress.increment_started()


def end_counting_update(trainer: "Trainer") -> None:
    """Counts a batch that has made an update, as Lightning's ``on_advance_end`` does."""
    trainer.fit_loop.epoch_loop._batches_that_stepped += 1


def send_training_logs(trainer: "Trainer") -> None:
    """Gives the loggers the batch's values if they are due, as they are when the Trainer is told to stop."""
    trainer._logger_connector.update_train_step_metrics()


def is_log_due(trainer: "Trainer") -> bool:
    """Tells whether the loggers get the values of the next batch that makes an update."""
    period = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return bool(period) and (trainer.fit_loop.epoch_loop._batches_that_stepped + 1) % period == 0


def validates_by_the_clock(trainer: "Trainer") -> bool:
    """Tells whether ``val_check_interval`` is a time, which Lightning allows from 2.6 on."""
    return getattr(trainer, "_val_check_time_interval", None) is not None


def _is_step_of(checkpoint: Any, step: int) -> bool:
    period = checkpoint._every_n_train_steps
    return period >= 1 and step % period == 0


def may_save_after(checkpoint: Any, step: int) -> bool:
    """Tells whether a ``ModelCheckpoint`` may save at the end of the batch that leads to this ``global_step``."""
    return checkpoint._train_time_interval is not None or _is_step_of(checkpoint, step)


def has_yet_to_save(checkpoint: Any, step: int) -> bool:
    """Tells whether this ``global_step`` is one of a ``ModelCheckpoint``'s steps, and it has saved nothing for it."""
    return _is_step_of(checkpoint, step) and checkpoint._last_global_step_saved != step


def note_evaluated_batch(trainer: "Trainer", loop: Any, dataloader_idx: int, result: Any) -> None:
    """Keeps a prediction, or counts an evaluated batch for the loggers, as Lightning's loop would."""
    if trainer.predicting and loop.return_predictions:
        loop._predictions[dataloader_idx].append(result)
    elif not (trainer.predicting or trainer.sanity_checking):
        loop._seen_batches_per_dataloader[dataloader_idx] += 1


def count_uneventful_batches(trainer: "Trainer", fetcher: Any) -> int:
    """Returns how many of the next training batches are known to be followed by another, and by no validation."""
    loop, progress = trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.batch_progress
    meets_others = trainer.world_size > 1 and hasattr(loop, "_broadcast_sigterm_tensor")
    if fetcher.length is None or loop.restarting or meets_others or skips_backward(trainer):
        return 0
    count = int(trainer.num_training_batches) - progress.current.ready - 1
    period = trainer.val_check_batch
    if trainer.enable_validation and isinstance(period, int):
        seen = progress.total.ready if trainer.check_val_every_n_epoch is None else progress.current.ready
        count = min(count, -(seen + 1) % period)
    return max(count, 0)


def logged_batch(trainer: "Trainer") -> Tuple[Any, Optional[int], Optional[bool]]:
    """Returns the batch that Lightning is logging for, its loader's index, and whether it is the loop's first."""
    results: Any = trainer._results
    return results.batch, results.dataloader_idx, trainer._logger_connector._first_loop_iter


@contextmanager
def with_logged_batch(
    trainer: "Trainer", batch: Any, dataloader_idx: Optional[int], is_first: Optional[bool]
) -> Iterator[None]:
    """Makes Lightning log for an earlier batch within the block. The arguments come from :func:`logged_batch`."""
    results = shadowed(trainer._results, batch=batch, batch_size=None, dataloader_idx=dataloader_idx)
    with results, shadowed(trainer._logger_connector, _first_loop_iter=is_first):
        yield


def is_between_batches(trainer: "Trainer") -> bool:
    """Tells whether the loop has begun a batch and has not reached the end of its epoch."""
    return trainer._logger_connector._first_loop_iter is not None


def as_in_training(trainer: "Trainer") -> ContextManager:
    return replaced(trainer.state, "stage", RunningStage.TRAINING)


def with_step_publisher(trainer: "Trainer", publish: Callable[[Callable, int], None]) -> ContextManager:
    """Returns a context in which ``publish`` decides when an evaluation batch's logs go to the loggers.

    It gets the function that sends them, and the step for it.
    """
    connector = trainer._logger_connector
    return shadowed(connector, update_eval_step_metrics=partial(publish, connector.update_eval_step_metrics))


def publishing_only_updates(trainer: "Trainer") -> ContextManager:
    """Returns a context in which only a batch that ends a call sends its logs, in manual optimization too."""
    connector = trainer._logger_connector
    stock = connector.update_train_step_metrics
    return shadowed(connector, update_train_step_metrics=lambda: None if is_accumulating(trainer) else stock())


def rate_finders(trainer: "Trainer") -> List[Any]:
    """Returns the callbacks with which ``Tuner.lr_find`` takes its readings."""
    kind = private("tuner.lr_finder", "_LRCallback")
    return [each for each in trainer.callbacks if isinstance(each, kind)]  # type: ignore[attr-defined]


def inside_hook(module: "LightningModule", hook: Optional[str]) -> ContextManager:
    """Returns a context in which ``self.log`` takes this hook to be running."""
    return shadowed(module, _current_fx_name=hook)


def running_hook(module: "LightningModule") -> Optional[str]:
    return module._current_fx_name


def publish_logs(trainer: "Trainer") -> None:
    """Updates the Trainer's metrics from what has been logged, as at the end of a batch."""
    if is_between_batches(trainer):
        trainer._logger_connector.on_batch_end()


def loop_of(trainer: "Trainer", stage: RunningStage) -> Any:
    """Returns Lightning's loop for a stage. Validation within a fit has another than ``Trainer.validate``."""
    if stage is RunningStage.VALIDATING and trainer.state.fn == "fit":
        return trainer.fit_loop.epoch_loop.val_loop
    names = {"train": "fit_loop", "validate": "validate_loop", "test": "test_loop", "predict": "predict_loop"}
    return getattr(trainer, names[stage.value])


def combined_loader_of(trainer: "Trainer", stage: RunningStage) -> Any:
    return loop_of(trainer, stage)._combined_loader


def fetcher_of(trainer: "Trainer", stage: RunningStage) -> Any:
    return loop_of(trainer, stage)._data_fetcher


def count_later_batches(trainer: "Trainer", stage: RunningStage, batch_idx: int, dataloader_idx: int) -> float:
    """Returns how many batches an evaluation's loader has after this one, which is infinite if it has no length."""
    loop = loop_of(trainer, stage)
    if loop._data_fetcher is not None and loop._data_fetcher.done:
        return 0
    counts = getattr(loop, "_max_batches", None) or loop.max_batches
    length = counts[dataloader_idx] if mode_of(loop._combined_loader) == "sequential" else max(counts)
    return length - batch_idx - 1


def mode_of(combined: CombinedLoader) -> Any:
    return combined._mode


@contextmanager
def loaders_set_up_alone(trainer: "Trainer", stages: List[RunningStage]) -> Iterator[None]:
    """Makes the loops of these stages take a lock while they ask for their loaders."""

    def alone(setup_data: Callable[[], None]) -> None:
        with _LOADER_REQUEST:
            setup_data()

    with ExitStack() as stack:
        for loop in (loop_of(trainer, stage) for stage in stages):
            stack.enter_context(shadowed(loop, setup_data=partial(alone, loop.setup_data)))
        yield


def seed_workers(loader: Any, rank: int) -> None:
    private("trainer.connectors.data_connector", "_auto_add_worker_init_fn")(loader, rank)


def known_indices(batch_sampler: Any) -> Any:
    """Wraps a batch sampler so that a ``BasePredictionWriter`` finds the indices of all its batches."""
    recorder = private("overrides.distributed", "_IndexBatchSamplerWrapper")(batch_sampler)
    recorder.seen_batch_indices = list(batch_sampler)
    return recorder


def before_transfer(module: "LightningModule", batch: Any, dataloader_idx: int) -> Any:
    return module._on_before_batch_transfer(batch, dataloader_idx)


def run_transfer_hooks(module: "LightningModule", batch: Any, dataloader_idx: int) -> Any:
    return module._apply_batch_transfer_handler(batch, torch.device("cpu"), dataloader_idx)


@trusted
def is_state(name: str, attributes: Dict[str, Any]) -> bool:
    """Tells whether ``name`` belongs to the state of the torchmetrics object that has these attributes."""
    return name == "_update_count" or name in attributes.get("_defaults", ())


def count_updates_of(metric: Any, count: int) -> None:
    """Adds to a torchmetrics object's count of updates, when one update has taken the place of ``count`` more."""
    metric._update_count += count


def step_value(metric: Any) -> Any:
    return metric._forward_cache


def set_step_value(metric: Any, value: Any) -> None:
    """Sets the value that Lightning logs for a torchmetrics object with ``on_step=True``."""
    vars(metric)["_forward_cache"] = value


def with_counts_in_batches(
    checkpoint: Mapping[str, Any], accumulation: int, per_step: int, trainer: "Trainer"
) -> Dict[str, Any]:
    """Returns a copy of a checkpoint with ``per_step`` batches for each ``accumulation`` that it has counted."""
    loops = deepcopy(checkpoint.get("loops") or {})
    progress = loops.get("fit_loop", {}).get("epoch_loop.batch_progress")
    if progress is None:
        return dict(checkpoint)
    # The other counts trail `ready` by the batch that is under way. Before 2.5, Lightning repeats that: a whole step.
    trail = 1 if hasattr(trainer.fit_loop.epoch_loop, "restarted_on_train_batch_end") else per_step
    for span in ("total", "current"):
        ready = progress[span]["ready"]
        batches = math.ceil(ready / accumulation) * per_step
        progress[span] = {name: max(batches - (ready - count) * trail, 0) for name, count in progress[span].items()}
    return {**checkpoint, "loops": loops}


def leave_run() -> NoReturn:
    """Ends ``fit``, ``validate``, ``test`` or ``predict`` early, with Lightning's usual teardown."""
    raise private("utilities.exceptions", "_TunerExitException")()

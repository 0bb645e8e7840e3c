"""Every private name of Lightning's that the IPU support uses."""

import threading
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from importlib import import_module
from inspect import currentframe
from operator import attrgetter
from traceback import walk_stack
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Dict, Iterator, List, Mapping, NoReturn, Optional

import torch

from ..plugins.environments import ClusterEnvironment
from ..trainer.states import RunningStage
from ..utilities.combined_loader import CombinedLoader
from ..utilities.exceptions import MisconfigurationException
from .patching import shadowed

if TYPE_CHECKING:
    from .. import LightningModule, Trainer

_ROOT = __name__.rsplit(".", 2)[0]
_NEEDED = {
    "core.module": ["LightningModule._on_before_batch_transfer", "LightningModule._apply_batch_transfer_handler"],
    "loops.fetchers": ["_DataFetcher.combined_loader", "_DataFetcher.setup"],
    "loops.fit_loop": ["_set_sampler_epoch"],
    "overrides.distributed": ["_IndexBatchSamplerWrapper"],
    "strategies.ddp": ["_sync_ddp_if_available"],
    "strategies.parallel": ["_all_gather_ddp_if_available"],
    "trainer.connectors.data_connector": [
        "_DataConnector._prepare_dataloader",
        "_DataLoaderSource.dataloader",
        "_auto_add_worker_init_fn",
    ],
    "utilities.exceptions": ["_TunerExitException"],
}
_NEEDED_ON_TRAINER = [
    "_accelerator_connector.use_distributed_sampler",
    "fit_loop._combined_loader",
    "fit_loop._data_source",
    "fit_loop.epoch_loop._num_ready_batches_reached",
    "fit_loop.epoch_loop.automatic_optimization._skip_backward",
    "strategy._lightning_optimizers",
]
# While Lightning asks for a loader, it patches `DataLoader` for the whole process. Two threads undo each other's patch.
_LOADER_REQUEST = threading.RLock()


def _private(module: str, name: str) -> Any:
    return attrgetter(name)(import_module(f"{_ROOT}.{module}"))


def fabric(module: str) -> Any:
    """A module of the Fabric that this Lightning is built on: each of Lightning's two packages has its own."""
    return import_module(f"{ClusterEnvironment.__module__.partition('.plugins.')[0]}.{module}")


def _exists(look_up: Callable[..., Any], *args: Any) -> bool:
    try:
        look_up(*args)
    except (ImportError, AttributeError):
        return False
    return True


def missing_names() -> List[str]:
    return [f"{path}.{name}" for path, names in _NEEDED.items() for name in names if not _exists(_private, path, name)]


def require_names(trainer: Any = None) -> None:
    missing = missing_names()
    if trainer is not None:
        missing += [f"Trainer.{name}" for name in _NEEDED_ON_TRAINER if not _exists(attrgetter(name), trainer)]
    if missing:
        raise MisconfigurationException(
            f"IPU support does not work with {_ROOT} {import_module(_ROOT).__version__}, which lacks"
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


def skip_host_backward(trainer: "Trainer", skip: bool = True) -> None:
    """Leaves ``zero_grad`` and ``backward`` out of the closures that the loop makes from now on."""
    trainer.fit_loop.epoch_loop.automatic_optimization._skip_backward = skip


def is_last_training_batch(trainer: "Trainer") -> bool:
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def count_optimizer_step(trainer: "Trainer") -> None:
    """Moves ``global_step``."""
    loop = trainer.fit_loop.epoch_loop
    if trainer.lightning_module.automatic_optimization:
        progress = loop.automatic_optimization.optim_progress.optimizer.step
    else:
        progress = loop.manual_optimization.optim_step_progress
    if progress.total.ready == progress.total.completed:
        progress.increment_ready()
    progress.increment_completed()


def lightning_optimizers(trainer: "Trainer") -> List[Any]:
    return trainer.strategy._lightning_optimizers


def loop_of(trainer: "Trainer", stage: RunningStage) -> Any:
    if stage is RunningStage.VALIDATING and trainer.state.fn == "fit":
        return trainer.fit_loop.epoch_loop.val_loop
    names = {"train": "fit_loop", "validate": "validate_loop", "test": "test_loop", "predict": "predict_loop"}
    return getattr(trainer, names[stage.value])


def loaders_of(trainer: "Trainer", stage: RunningStage) -> List[Any]:
    combined = combined_loader_of(trainer, stage)
    return [] if combined is None else combined.flattened


def combined_loader_of(trainer: "Trainer", stage: RunningStage) -> Any:
    return loop_of(trainer, stage)._combined_loader


def loader_being_fetched() -> Optional[CombinedLoader]:
    """What a loop is reading, if the caller works for one. A hook's ``iter(trainer.val_dataloaders)`` does not."""
    fetcher = _private("loops.fetchers", "_DataFetcher")
    frames = (frame for frame, _ in walk_stack(currentframe()) if frame.f_globals.get("__name__") == fetcher.__module__)
    owners = (frame.f_locals.get("self") for frame in frames)
    return next((owner.combined_loader for owner in owners if isinstance(owner, fetcher)), None)


def fetch_like_a_loop(combined: CombinedLoader) -> Iterator[Any]:
    fetcher = _private("loops.fetchers", "_DataFetcher")()
    fetcher.setup(combined)
    return fetcher


def mode_of(combined: CombinedLoader) -> Any:
    return combined._mode


@contextmanager
def intercepted_loaders(
    trainer: "Trainer", stages: List[RunningStage], prepare: Callable[[Any, RunningStage], Any]
) -> Iterator[None]:
    """Passes each stage's loaders through ``prepare``, and keeps Lightning from rebuilding them."""

    def intercept(stage: RunningStage) -> None:
        loop = loop_of(trainer, stage)
        request, setup_data = loop._data_source.dataloader, loop.setup_data

        def setup_data_alone() -> None:
            with _LOADER_REQUEST:
                setup_data()

        stack.enter_context(shadowed(loop._data_source, dataloader=lambda: prepare(request(), stage)))
        stack.enter_context(shadowed(loop, setup_data=setup_data_alone))

    with ExitStack() as stack:
        stack.enter_context(shadowed(trainer._data_connector, _prepare_dataloader=lambda loader, **_: loader))
        for stage in stages:
            intercept(stage)
        yield


def seed_workers(loader: Any, rank: int) -> None:
    _private("trainer.connectors.data_connector", "_auto_add_worker_init_fn")(loader, rank)


def reduce_across_processes(tensor: torch.Tensor, group: Any, operation: Any) -> torch.Tensor:
    return _private("strategies.ddp", "_sync_ddp_if_available")(tensor, group, operation)


def stack_across_processes(tensor: torch.Tensor, group: Any, sync_grads: bool) -> torch.Tensor:
    return _private("strategies.parallel", "_all_gather_ddp_if_available")(tensor, group, sync_grads)


def set_sampler_epoch(loader: Any, epoch: int) -> None:
    _private("loops.fit_loop", "_set_sampler_epoch")(loader, epoch)


def recording_indices(batch_sampler: Any) -> Any:
    """The kind of batch sampler from which a ``BasePredictionWriter`` takes ``seen_batch_indices``."""
    return _private("overrides.distributed", "_IndexBatchSamplerWrapper")(batch_sampler)


def run_transfer_hooks(module: "LightningModule", batch: Any, dataloader_idx: int) -> Any:
    batch = type(module)._on_before_batch_transfer(module, batch, dataloader_idx)
    return module._apply_batch_transfer_handler(batch, torch.device("cpu"), dataloader_idx)


def postponing_transfer_hooks(module: "LightningModule") -> ContextManager:
    """Keeps the loops from calling the first hook. They name the loader, which the model summary does not."""
    plain = module._on_before_batch_transfer
    return shadowed(module, _on_before_batch_transfer=lambda batch, **loader: batch if loader else plain(batch))


def reporting_device(module: torch.nn.Module, device: torch.device) -> ContextManager:
    """Makes ``module.device`` answer ``device``, if it is a ``LightningModule``."""
    return shadowed(module, **({"_device": device} if "_device" in vars(module) else {}))


def set_step_value(metric: Any, value: Any) -> None:
    """What Lightning logs for a torchmetrics object with ``on_step=True``."""
    metric._forward_cache = value


def with_batch_counts(checkpoint: Mapping[str, Any], convert: Callable[[int], int]) -> Dict[str, Any]:
    """A copy of the checkpoint whose counts of training batches are converted."""
    loops = deepcopy(checkpoint.get("loops") or {})
    progress = loops.get("fit_loop", {}).get("epoch_loop.batch_progress")
    if progress is None:
        return dict(checkpoint)
    for span in ("total", "current"):
        ready = progress[span]["ready"]  # the other counts trail it by the batch that is under way
        progress[span] = {name: max(convert(ready) - (ready - count), 0) for name, count in progress[span].items()}
    return {**checkpoint, "loops": loops}


def leave_run() -> NoReturn:
    """Ends ``fit``, ``validate``, ``test`` or ``predict`` early, with Lightning's usual teardown."""
    raise _private("utilities.exceptions", "_TunerExitException")()

"""What each patch of the series holds."""

import re
from typing import Dict, List, NamedTuple, Optional, Set, Tuple

from . import PACKAGE, TESTS, ExportError, extension_points
from .edits import Edit, add_import, add_to_all, before_line, in_place_of
from .sources import imported_names, with_imports

_CONNECTOR = f"{PACKAGE}/trainer/connectors/accelerator_connector.py"
_RUNIF = f"{PACKAGE}/utilities/testing/_runif.py"
_CHOOSE_IPU = """\
        if hasattr(plugins, "__iter__"):
            plugins = list(plugins)  # a generator could be read only once
        is_for_ipu, as_written = wants_ipu(accelerator, strategy, plugins), (strategy, devices)
        if is_for_ipu:
            ipu = ipu_arguments(accelerator, strategy, devices, precision, plugins)
            accelerator, strategy, devices = ipu["accelerator"], ipu["strategy"], ipu["devices"]
            precision, plugins = ipu["precision"], ipu["plugins"]

"""
_EXPLAIN_IPU = """\
self._lazy_init_strategy()

        if is_for_ipu:  # only now are the processes known
            explain_gpu_arguments(ipu["strategy"], *as_written)"""
_REQUIRE_IPU = """\
    if ipu:
        if not IPUAccelerator.is_available():
            reasons.append("IPU")
        kwargs["ipu"] = True

"""


class Patch(NamedTuple):
    subject: str
    body: str
    changelog: Optional[str]
    #: How the paths of its new sources begin. It also brings the files that they import.
    sources: Optional[str]
    #: A pattern for the paths of its tests.
    tests: str
    edits: List[Edit]


def _export(package: str, module: str, *names: str) -> List[Edit]:
    path = f"{PACKAGE}/{package}/__init__.py"
    return [add_import(path, f"lightning.pytorch.{module}", ", ".join(names)), *(add_to_all(path, n) for n in names)]


def _folder(name: str, subject: str, body: str) -> Patch:
    return Patch(f"IPU: {subject}", body, None, f"_ipu/{name}/", rf"_ipu/test_{name}_alone", [])


SERIES = [
    Patch(
        "Add a DDP strategy that reduces once per optimizer step",
        "In manual optimization, DDP reduces in every backward pass, and it rejects parameters that one pass leaves"
        " unused. This strategy averages an optimizer's gradients when they are first used, or else at its step."
        " It needs no IPU.",
        'Added `StepSyncDDPStrategy` (`strategy="ddp_step_sync"`), which in manual optimization reduces gradients once'
        " per optimizer step",
        "strategies/ddp_step_sync.py",
        r"test_ddp_step_sync",
        _export("strategies", "strategies.ddp_step_sync", "StepSyncDDPStrategy"),
    ),
    Patch(
        "Let a strategy say how many batches an update takes",
        "A device may spread one update over replicas, or make several updates in one call. The Trainer's flag stays as"
        " the user set it.",
        "Added `Strategy.batches_per_update`, `batches_per_step` and `ends_accumulation`",
        None,
        r"test_own_accumulation",
        extension_points.ACCUMULATION,
    ),
    Patch(
        "Let a strategy own the backward pass",
        "A device that compiles the whole training step has no use for `zero_grad` and `backward` on the host.",
        "Added `Strategy.optimize_batch`, which runs the optimization of one training batch",
        None,
        r"test_own_optimization",
        extension_points.OPTIMIZATION,
    ),
    Patch(
        "Let a strategy prepare the loaders",
        "One that shards the data itself, or reads ahead, can now keep Lightning from rebuilding a loader.",
        "Added `Strategy.select_dataloaders` and `prepare_dataloader`",
        None,
        r"test_own_loaders",
        extension_points.LOADERS,
    ),
    _folder("base", "add the shared words", "Options, nested batches, errors, signals and processes."),
    Patch(
        "Add the IPU accelerator",
        "It finds Graphcore IPUs through PopTorch, which it imports on first use, and `RunIf(ipu=True)` marks the tests"
        " that need one. It is registered only together with its strategy: alone, it would train on the CPU.",
        "Added an experimental `IPUAccelerator` for Graphcore IPUs",
        "accelerators/ipu.py",
        r"accelerators/",
        [
            add_import(_RUNIF, "lightning.pytorch.accelerators.ipu", "IPUAccelerator"),
            before_line(_RUNIF, "mps: Optional[bool] = None,", "    ipu: bool = False,\n"),
            before_line(_RUNIF, "mps: If True:", "        ipu: Require that PopTorch finds an IPU.\n"),
            before_line(_RUNIF, "return reasons, kwargs", _REQUIRE_IPU),
            before_line(f"{TESTS}/conftest.py", '"tpu": "PL_RUN_TPU_TESTS",', '        "ipu": "PL_RUN_IPU_TESTS",\n'),
        ],
    ),
    _folder("batching", "turn loaders into the inputs of a call", "One call of the device takes several batches."),
    Patch(
        "Add the IPU precision plugin",
        "The 16-bit modes cast on the host, which halves what is streamed to the device.",
        "Added an experimental `IPUPrecision` plugin",
        "plugins/precision/ipu.py",
        r"plugins/precision/",
        [
            *_export("plugins", "plugins.precision.ipu", "IPUPrecision", "IPUPrecisionPlugin"),
            *_export("plugins/precision", "plugins.precision.ipu", "IPUPrecision", "IPUPrecisionPlugin"),
        ],
    ),
    _folder(
        "tape",
        "record a step's work with the weights",
        "The step's Python runs on the host. Its calls on the weights give stand-ins and form a graph.",
    ),
    _folder("replay", "skip Python that is proven to do the same again", "A pod outruns the Python of a large model."),
    _folder(
        "lowering",
        "lower the graph to a core of operators",
        "PopTorch fails or is silently wrong on many ordinary forms, so a program holds only a short list of them.",
    ),
    _folder("update", "turn a loss into new weights", "With PopART's optimizer, or with torch's own on the tape."),
    _folder("device", "compile and run programs", "Their cache, their weights, and the lockstep of processes."),
    _folder("schedule", "queue the steps for the device", "Several steps share one call, and get its values."),
    Patch(
        "Add the IPU strategy, and let the Trainer choose it",
        "This is `_ipu/trainer/`, which alone knows of Lightning's loops. The accelerator connector picks the"
        " accelerator, the strategy and the precision plugin together, since none of them works without the others.",
        'Added an experimental `IPUStrategy`, which `Trainer(accelerator="ipu")` selects',
        "_ipu/trainer/",
        r"accelerators/|plugins/|deprecated_api/|strategies/test_ipu|test_layout",
        [
            *_export("accelerators", "accelerators.ipu", "IPUAccelerator"),
            *_export("strategies", "strategies.ipu", "IPUStrategy"),
            add_import(
                _CONNECTOR,
                "lightning.pytorch._ipu.trainer.connector",
                "explain_gpu_arguments, ipu_arguments, wants_ipu",
            ),
            before_line(_CONNECTOR, "self._check_config_and_set_final_flags(", _CHOOSE_IPU),
            in_place_of(_CONNECTOR, "self._lazy_init_strategy()", _EXPLAIN_IPU),
        ],
    ),
    Patch(
        "IPU: test whole runs against the CPU Trainer", "They need PopTorch, or an emulator of it.", None, None, r"", []
    ),
]


def share_out(files: Dict[str, str]) -> List[Tuple[Patch, Set[str]]]:
    """Gives each patch its files. A test that needs the strategy waits for it, and the last takes all that is left."""
    shares = []
    given: Set[str] = set()
    for patch in SERIES[:-1]:
        own = [path for path in files if patch.sources and path.startswith(f"{PACKAGE}/{patch.sources}")]
        if patch.sources and not own:
            raise ExportError(f"{patch.sources} is not among our sources. Adapt tools/patch_export/series.py.")
        present = given | with_imports(own, files)
        for path in files:
            if path.startswith(TESTS) and "/test_" in path and re.search(patch.tests, path):
                needed = with_imports([path], files)
                has_strategy = f"{PACKAGE}/strategies/ipu.py" in present
                if has_strategy or not any(_needs_later_patch(each, files[each]) for each in needed - present):
                    present |= needed
        shares.append((patch, present - given))
        given = present
    return [*shares, (SERIES[-1], files.keys() - given)]


def _needs_later_patch(path: str, text: str) -> bool:
    needs_registry = any(name.endswith(("IPUStrategy", "accelerators.IPUAccelerator")) for name in imported_names(text))
    return path.startswith(PACKAGE) or needs_registry or re.search(r'(accelerator|strategy)="ipu', text) is not None

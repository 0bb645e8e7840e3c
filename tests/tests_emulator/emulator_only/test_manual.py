"""Holds the three lists of docs/emulator-names.md to the code."""

import inspect
import re
from collections import Counter
from functools import reduce
from pathlib import Path

import poptorch
import pytest
import torch

from tests_emulator.helpers import infer, line, options, t, train

MANUAL = Path(__file__).parents[3] / "docs" / "emulator-names.md"
MODULES = {"poptorch": poptorch, **{name: getattr(poptorch, name) for name in ("optim", "profiling", "testing")}}
GROUPS = ("Distributed", "Jit", "Precision", "TensorLocations", "Training", "_Popart")


def listed(heading):
    """Each row of a list gives owners, then members that all of those have."""
    section = MANUAL.read_text(encoding="utf-8").split(f"\n## {heading}\n")[1].split("\n#")[0]
    rows = [[re.findall("`(.+?)`", cell) for cell in row.split("|")[1:3]] for row in re.findall(r"\n(\|.*)", section)]
    return [(owner, member) for owners, members in rows for owner in owners for member in members]


def is_ours(value):
    return not inspect.ismodule(value) and getattr(value, "__module__", "").startswith("poptorch_emulator")


def public_names():
    names, classes = set(), {f"Options.{group}": type(getattr(poptorch.Options(), group)) for group in GROUPS}
    for owner, module in MODULES.items():
        for name in getattr(module, "__all__", None) or vars(module):
            value = getattr(module, name)
            if not name.startswith("_") and is_ours(value) and callable(value):
                names.add((owner, name))
                if inspect.isclass(value):
                    classes[name if module is poptorch else f"{owner}.{name}"] = value
    for owner, kind in classes.items():
        # What a class inherits from another public one is listed there, and what all options share under Options.
        elsewhere = {*classes.values(), *(() if owner == "Options" else poptorch.Options.__mro__)} - {kind}
        for base in filter(is_ours, set(kind.__mro__) - elsewhere):
            for name, member in vars(base).items():
                function = member.fget if isinstance(member, property) else getattr(base, name, None)
                if not name.startswith("_") and inspect.isfunction(function) and is_ours(function):
                    names.add((owner, name))
    return names


def test_every_public_name_is_in_exactly_one_list():
    assert Counter(listed("Modelled") + listed("Accepted without effect") + listed("Refused")) == Counter(
        public_names()
    )


@pytest.mark.parametrize(("owner", "member"), listed("Refused"))
def test_what_is_listed_as_refused_raises(owner, member):
    executor = infer(line())
    executor(t(1))
    function = getattr({**MODULES, "PoplarExecutor": executor, "CPU": poptorch.CPU(torch.neg, "id")}[owner], member)
    required = [each for each in inspect.signature(function).parameters.values() if each.default is each.empty]
    with pytest.raises(poptorch.Error, match="emulator does not model"):
        function(*[t(1)] * len(required))


def test_nothing_else_is_an_outright_refusal():
    for owner, member in listed("Modelled") + listed("Accepted without effect"):
        found = MODULES.get(owner) or reduce(getattr, owner.split("."), poptorch)
        function = getattr(found, member, None)
        names = function.__code__.co_names if inspect.isfunction(function) else ()
        assert names[:1] != ("not_emulated",), (owner, member)


LOCATION = poptorch.TensorLocationSettings().useOnChipStorage(False).useReplicatedTensorSharding()
LOCATION.minElementsForOffChip(2).minElementsForReplicatedTensorSharding(2).useIOTilesToLoad().useIOTilesToStore()
ARGUMENT_OF = {
    "available_memory_proportion": {"IPU0": 0.1},
    "dtype": torch.half,
    "engine_options": {"key": "value"},
    "half_float_casting": poptorch.HalfFloatCastingBehavior.FloatDowncastToHalf,
    "ipu_id": 3,
    "location": LOCATION,
    "max_lines": 1,
    "num_tiles": 32,
    "patterns": {"TiedGather": True},
    "sync_pattern": poptorch.SyncPattern.SinglePipeline,
    "trace_model": False,
    **dict.fromkeys(["log_dir", "name"], "text"),
    **dict.fromkeys(["enabled", "log_cycle_count", "value"], True),
}


def test_the_options_listed_as_without_effect_change_no_result_and_write_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    opts, model = options(), line((2.0,))
    for owner, member in listed("Accepted without effect"):
        if owner.startswith("Options"):
            setter = reduce(getattr, [*owner.split(".")[1:], member], opts)
            parameters = inspect.signature(setter).parameters.values()
            setter(*(ARGUMENT_OF[each.name] for each in parameters if each.default is each.empty))
    assert (train(model, opts)(t(3)), model.w) == (6, -1)
    assert not list(tmp_path.iterdir())


def test_weights_cannot_differ_between_replicas():
    with pytest.raises(poptorch.Error, match="emulator does not model"):
        infer(line()).w.replicaGrouping(poptorch.CommGroupType.Consecutive, 2, poptorch.VariableRetrievalMode(0))

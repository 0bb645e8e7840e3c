"""The emulator parses options files. PopTorch executes them, so there the refusals below differ."""

import poptorch
import pytest
import torch

LINES = [
    "# Für das Training",
    "deviceIterations(4).replicationFactor(2)  # chained",
    "",
    "\tTraining.gradientAccumulation(gradient_accumulation=3) ",
    "outputMode(poptorch.OutputMode.EveryN, 2)",
    "Precision.setPartialsType(torch.half)",
    "modelName('run #1')",
    "randomSeed(-1)",
    'setAvailableMemoryProportion({"IPU0": 0.25})',
    "setExecutionStrategy(poptorch.ShardedExecution(poptorch.Stage('a').ipu(1), ['b', 'c']))",
    "TensorLocations.setWeightLocation(poptorch.TensorLocationSettings().useOnChipStorage(False))",
    "_Popart.set('dotChecks', {'FINAL'})",
]


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8", options=None):
        path = tmp_path / "ipu.conf"
        path.write_bytes(text.encode(encoding))
        return (options or poptorch.Options()).loadFromFile(path)

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_equals_the_same_calls_in_python(load, newline, encoding):
    expected = poptorch.Options().deviceIterations(4).replicationFactor(2).modelName("run #1").randomSeed(-1)
    expected.outputMode(poptorch.OutputMode.EveryN, 2).setAvailableMemoryProportion({"IPU0": 0.25})
    expected.setExecutionStrategy(poptorch.ShardedExecution())
    expected.Training.gradientAccumulation(3)
    expected.Precision.setPartialsType(torch.half)
    expected.TensorLocations.setWeightLocation(poptorch.TensorLocationSettings().useOnChipStorage(False))
    expected._Popart.set("dotChecks", {"FINAL"})
    loaded = load(newline.join(LINES), encoding)
    assert loaded.showCompilationProgressBar(False).toDict() == expected.showCompilationProgressBar(False).toDict()
    assert loaded._execution_strategy.stage("b").blocks == ("b", "c")


def test_a_second_file_changes_only_what_it_names(load):
    options = load("deviceIterations(1)", options=load("deviceIterations(4)\nreplicationFactor(2)"))
    assert (options.device_iterations, options.replication_factor) == (1, 2)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("deviceIterations(4", "SyntaxError"),
        ("deviceIterations = 4", "one setter call"),
        ("deviceIteration(4)", "Did you mean 'deviceIterations'"),
        ("options.deviceIterations(4)", "'options' is unknown"),
        ("deviceIterations('4')", "must be of type int"),
        ("deviceIterations()", "device_iterations"),
        ("deviceIterations(2 * 2)", "literal"),
        ("outputMode(All)", "'All' is unknown"),
        ("outputMode(poptorch.OutputMode.Al)", "Did you mean 'All'"),
        ("Training(4)", "cannot be called"),
    ],
)
def test_an_error_names_the_file_the_line_and_the_cause(load, line, cause):
    with pytest.raises(poptorch.ConfigFileError, match=r"line 4 of ipu\.conf") as caught:
        load(f"# comment\n\nreplicationFactor(2)\n{line}\n")
    assert cause in str(caught.value)
    assert line in str(caught.value)


def test_a_syntax_error_leaves_the_options_untouched(load):
    options = poptorch.Options()
    with pytest.raises(poptorch.ConfigFileError):
        load("deviceIterations(4)\nreplicationFactor(", options=options)
    assert options.device_iterations == 1


def test_another_encoding_is_named_as_the_cause(load):
    with pytest.raises(poptorch.ConfigFileError, match="UTF-8"):
        load("deviceIterations(4)", "utf-16")


@pytest.mark.parametrize(
    "line",
    [
        "modelName(open(PATH, 'w').name)",
        "modelName(torch.save(1, PATH))",
        "modelName(f\"{open(PATH, 'w')}\")",
        "deviceIterations(1); open(PATH, 'w')",
        "__init__()",
        "modelName('a'.upper())",
        "loadFromFile(PATH)",
    ],
)
def test_nothing_is_executed(load, tmp_path, line):
    marker = tmp_path / "marker"
    with pytest.raises(poptorch.ConfigFileError):
        load(line.replace("PATH", repr(str(marker))))
    assert not marker.exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("deviceIterations(4)\n" * 100_000, "limit of 1000000 characters"),
        (f"modelName('{'a' * 20_000}')", "limit of 10000 characters"),
        (f"deviceIterations({'-' * 9_000}1)", "limit of 100 levels"),
        (f"deviceIterations({'[' * 150}{']' * 150})", "limit of 100 levels"),
        (f"deviceIterations(torch{'.a' * 4_000})", "limit of 100 levels"),
    ],
    ids=["file", "line", "signs", "brackets", "attributes"],
)
def test_a_huge_or_deeply_nested_file_is_refused(load, text, cause):
    with pytest.raises(poptorch.ConfigFileError, match=cause):
        load(text)


def test_deeply_nested_json_is_refused():
    with pytest.raises(ValueError, match="nested too deeply"):
        poptorch.Options().from_json("[" * 100_000)

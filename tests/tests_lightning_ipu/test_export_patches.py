"""The installed `lightning` package stands in for a clone of upstream."""

import re
import shutil
import sys
from importlib import metadata
from types import SimpleNamespace

import pytest

from tests_lightning_ipu.interpreters import CHECKOUT, TRAIN, Environment, commit_all, run, write_files

PACKAGE = "src/lightning/pytorch"
CONNECTOR = f"{PACKAGE}/trainer/connectors/accelerator_connector.py"
FOLDERS = ["base", "batching", "tape", "replay", "lowering", "update", "device", "schedule", "trainer"]
#: What a clone has and a release lacks, cut down to what the export and our tests need.
BESIDE_THE_PACKAGE = {
    ".gitignore": "__pycache__/\ndata/\n",
    "pyproject.toml": f"""\
[tool.ruff]
line-length = 120
target-version = "py3{min(sys.version_info.minor, 9)}"
lint.select = ["F", "I", "UP", "SIM108", "S102", "S307"]
""",
    f"{PACKAGE}/CHANGELOG.md": "## [unreleased] - YYYY-MM-DD\n\n### Added\n\n-\n\n### Fixed\n\n-\n\n## [2.3.0]\n",
    "tests/tests_pytorch/__init__.py": "",
    "tests/tests_pytorch/conftest.py": 'def filters():\n    return {\n        "tpu": "PL_RUN_TPU_TESTS",\n    }\n',
    "tests/tests_pytorch/helpers/runif.py": """\
import pytest

from lightning.pytorch.utilities.testing import _runif_reasons


def RunIf(**conditions):
    return pytest.mark.skipif(bool(_runif_reasons(**conditions)[0]), reason="no device")
""",
    **{
        f"tests/tests_pytorch/{package}/__init__.py": ""
        for package in ("accelerators", "deprecated_api", "helpers", "plugins", "plugins/precision", "strategies")
    },
}
# Each stage runs in a fork, which imports Lightning anew but shares the seconds that torch takes.
APPLY_AND_TEST = f"""{TRAIN}
import importlib.util, multiprocessing, os, subprocess, sys
import pytest, torch._dynamo, torchmetrics

def run_tests(*arguments):
    import lightning.pytorch

    assert lightning.pytorch.__file__.startswith(os.getcwd())
    assert "poptorch" not in sys.modules
    assert pytest.main(["-q", "-p", "no:cacheprovider", "--strict-markers", *arguments]) == 0

def train_on_emulator():
    import poptorch_emulator

    poptorch_emulator.install()
    # These show whether the edits of the connector do all that our import hook does.
    assert pytest.main(["-q", "-p", "no:cacheprovider", "tests/tests_pytorch/_ipu/test_gpu_configuration.py"]) == 0
    with poptorch_emulator.record() as traffic:
        train("lightning.pytorch", accelerator="ipu")
    print("updates:", traffic.updates)

def in_fork(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == 0

assert importlib.util.find_spec("lightning_ipu") is None
sys.modules.update(hypothesis=None, expecttest=None)  # upstream's requirements lack them
for patch in sys.argv[1:]:
    subprocess.check_call(["git", "am", "--quiet", patch])
    importlib.invalidate_caches()
    files = subprocess.check_output(["git", "diff", "--name-only", "HEAD~"], text=True).split()
    # The tests of the first patch take long, and our own suite runs them.
    options = ["--collect-only"] if patch == sys.argv[1] else []
    in_fork(run_tests, *options, *(file for file in files if "/test_" in file))
in_fork(train_on_emulator)
"""


def git(clone, *arguments):
    return run("git", *arguments, cwd=clone).stdout


def export(clone, out, *arguments, check=True):
    tool = CHECKOUT / "tools/export_patches.py"
    return run(sys.executable, tool, clone, "--out", out, *arguments, cwd=clone.parent, check=check)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def files_of(patch):
    return re.findall(r"^diff --git a/(\S+)", patch.read_text(encoding="utf-8"), re.MULTILINE)


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    folder = tmp_path_factory.mktemp("upstream")
    release = metadata.distribution("lightning").locate_file("lightning")
    shutil.copytree(release, folder / "src/lightning", ignore=shutil.ignore_patterns("__pycache__", "app", "store"))
    write_files(folder, BESIDE_THE_PACKAGE)
    accelerators = folder / PACKAGE / "accelerators/__init__.py"
    if "__all__" not in accelerators.read_text():  # older releases have none
        accelerators.write_text(accelerators.read_text() + '\n__all__ = [\n    "Accelerator",\n]\n')
    commit_all(folder)
    return folder


@pytest.fixture
def clone(upstream, tmp_path):
    return shutil.copytree(upstream, tmp_path / "clone")


@pytest.fixture(scope="module")
def series(upstream, tmp_path_factory):
    out, before = tmp_path_factory.mktemp("series"), snapshot(upstream)
    done = export(upstream, out, "--pull-request", 123)
    return SimpleNamespace(patches=sorted(out.iterdir()), done=done, clone_changed=snapshot(upstream) != before)


def test_the_clone_is_untouched_and_ruff_is_content(series):
    assert not series.clone_changed
    assert series.done.stdout.splitlines() == list(map(str, series.patches))
    assert [patch.name[:5] for patch in series.patches] == [f"{number:04}-" for number in range(1, 17)]
    assert "object to" not in series.done.stderr


def test_each_patch_has_code_and_tests_and_at_most_one_folder(series):
    folders = []
    for patch in series.patches:
        files, text = files_of(patch), patch.read_text(encoding="utf-8")
        sources = [file for file in files if file.startswith(PACKAGE) and file.endswith(".py")]
        assert sources or patch == series.patches[-1]
        assert any("/test_" in file for file in files)
        folders.append(sorted({*re.findall(r"/_ipu/(\w+)/", " ".join(sources))}))
        is_public = any("/_ipu/" not in file for file in sources)
        assert len(re.findall(r"^\+- Added .*/pull/123\)\)$", text, re.MULTILINE)) == is_public
        assert "extension_points" not in text
    assert list(filter(None, folders)) == [[each] for each in FOLDERS]
    for patch in series.patches[:4]:
        assert not re.search(r"\bipu|IPU[A-Z]", patch.read_text(encoding="utf-8"))


def test_all_our_files_arrive_in_upstreams_form(series, clone):
    git(clone, "am", *series.patches)
    ours = {
        f"{target}/{file.relative_to(CHECKOUT / folder).as_posix()}"
        for folder, target in (("src/pytorch_lightning", PACKAGE), ("tests/tests_pytorch", "tests/tests_pytorch"))
        for file in (CHECKOUT / folder).rglob("*.py")
    }
    added = set(git(clone, "diff", "--name-only", "--diff-filter=A", f"HEAD~{len(series.patches)}").split())
    assert ours - added - BESIDE_THE_PACKAGE.keys() == {f"{PACKAGE}/_ipu/trainer/backports.py"}
    assert git(clone, "ls-files", "--cached", "--ignored", "--exclude-standard", "--", *added) == ""
    for path in added:
        text = (clone / path).read_text(encoding="utf-8")
        assert text == "" or text.startswith("# Copyright The Lightning AI team."), path
        stale = r"^\s*from \.|pytorch_lightning[. ]|^\s*(from|import) (lightning_ipu|poptorch_emulator|hypothesis)"
        assert not re.search(stale, text, re.MULTILINE), path


def test_the_tree_works_after_every_patch(series, clone, tmp_path):
    environment = Environment(tmp_path / "environment")
    shutil.copytree(CHECKOUT / "src/poptorch_emulator", environment.site_packages / "poptorch_emulator")
    variables = {"PYTHONPATH": clone / "src", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
    output = run(environment.python, "-c", APPLY_AND_TEST, *series.patches, cwd=clone, **variables).stdout
    outcomes = re.findall(r"^\d+ (passed|skipped|tests collected)", output, re.MULTILINE)
    # All tests of the last patch need a device. The run on the emulator comes after them.
    assert outcomes == ["tests collected", *["passed"] * (len(series.patches) - 2), "skipped", "passed"]
    assert output.endswith("updates: 4\n")


@pytest.mark.parametrize(
    ("path", "change", "message"),
    [
        (CONNECTOR, lambda text: text.replace("_check_config_and", "_check_and"), "self._check_config_and_set_final"),
        (f"{PACKAGE}/CHANGELOG.md", lambda text: text.replace("unreleased", "9.0"), "the unreleased section"),
        (f"{PACKAGE}/strategies/ipu.py", lambda text: "THEIRS = 1\n", "a file of its own"),
    ],
)
def test_the_error_names_the_file_and_the_spot_when_upstream_has_moved(clone, tmp_path, path, change, message):
    write_files(clone, {path: change((clone / path).read_text() if (clone / path).exists() else "")})
    commit_all(clone)
    done = export(clone, tmp_path / "out", check=False)
    assert done.returncode == 1
    assert re.search(f"error: Upstream has moved.*{path}", done.stderr)
    assert message in done.stderr
    assert not (tmp_path / "out").exists()


def test_bad_folders_are_refused(upstream, series, tmp_path):
    for clone, out, message in [
        (tmp_path / "nowhere", tmp_path / "out", "is not the root of a git clone"),
        (upstream / "src", tmp_path / "out", "is not the root of a git clone"),
        (upstream, upstream / "out", "is inside the clone"),
        (upstream, series.patches[0].parent, "already holds patches"),
    ]:
        done = export(clone, out, check=False)
        assert done.returncode == 1
        assert message in done.stderr

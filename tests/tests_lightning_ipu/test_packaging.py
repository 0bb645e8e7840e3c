"""Installs a copy of the checkout into scratch environments."""

import email
import shutil
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests_lightning_ipu.interpreters import CHECKOUT, ROOTS, TRAIN, Environment, commit_all, run

NAME = "pytorch-lightning-ipu"
# A setuptools that can make wheels by itself saves the download of one, and with it the need for a network.
OFFLINE = ("--no-index", "--no-build-isolation") if Version(metadata.version("setuptools")) >= Version("70.1") else ()
USE = f"""{TRAIN}
import poptorch_emulator, sys

for root in {ROOTS}:
    with poptorch_emulator.record() as traffic:
        strategy = train(root, accelerator="ipu").strategy
    assert traffic.updates == 4
    print(sys.modules[type(strategy).__module__].__file__)
"""
USE_WITHOUT_US = f"""{TRAIN}
from importlib.util import find_spec

trainer = train("pytorch_lightning", accelerator="cpu")
for name in ("lightning_ipu", "poptorch_emulator", "pytorch_lightning.strategies.ipu", "pytorch_lightning._ipu"):
    assert find_spec(name) is None, name
print(sorted(trainer._accelerator_connector._accelerator_types))
"""


@pytest.fixture
def project(tmp_path):
    """Builds leave files behind, and a git URL would miss what is not committed."""
    folder = tmp_path / "project"
    shutil.copytree(CHECKOUT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, folder)
    return folder


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "environment")


def pip(environment, *arguments):
    return run(environment.python, "-m", "pip", *arguments, cwd=environment.site_packages.parent)


def install(environment, *arguments):
    # Without `--ignore-installed`, pip would try to replace the test environment's own install.
    pip(environment, "install", *OFFLINE, "--no-deps", "--ignore-installed", *arguments)


def build_wheel(project, environment, tmp_path):
    pip(environment, "wheel", *OFFLINE, "--no-deps", "--wheel-dir", tmp_path, project)
    (wheel,) = tmp_path.glob("*.whl")
    return wheel


def assert_trains_from(folder, environment, tmp_path):
    files = run(environment.python, "-c", USE, cwd=tmp_path, POPTORCH_EMULATOR=1).stdout.splitlines()
    assert files == [str(folder / "pytorch_lightning/strategies/ipu.py")] * len(ROOTS)


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts}


def test_a_wheel_adds_to_lightning_and_leaves_it_intact(project, environment, tmp_path):
    wheel = build_wheel(project, environment, tmp_path)
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    sources = {path.relative_to(project / "src").as_posix() for path in files_in(project / "src")}
    assert shipped == {name for name in sources if ".egg-info/" not in name} | {"lightning_ipu.pth"}
    for distribution in ("pytorch-lightning", "lightning"):
        assert not shipped & set(map(str, metadata.files(distribution)))

    # As for a user, the two distributions share a folder.
    stock = metadata.distribution("pytorch-lightning").locate_file("pytorch_lightning")
    shutil.copytree(stock, environment.site_packages / "pytorch_lightning")
    before = files_in(environment.site_packages)
    install(environment, wheel)
    assert_trains_from(environment.site_packages, environment, tmp_path)

    pip(environment, "uninstall", "--yes", NAME)
    assert files_in(environment.site_packages) == before
    accelerators = run(environment.python, "-c", USE_WITHOUT_US, cwd=tmp_path).stdout
    assert "'cpu'" in accelerators
    assert "'ipu'" not in accelerators


def test_a_git_url_trains(project, environment, tmp_path):
    commit = commit_all(project)
    install(environment, f"{NAME} @ git+file://localhost{project}@{commit}")
    assert_trains_from(environment.site_packages, environment, tmp_path)


def test_an_editable_install_trains_and_uninstalls(project, environment, tmp_path):
    before = files_in(environment.site_packages)
    install(environment, "--editable", project)
    assert_trains_from(project / "src", environment, tmp_path)
    pip(environment, "uninstall", "--yes", NAME)
    assert files_in(environment.site_packages) == before


def test_the_requirements_keep_real_poptorchs_torch(project, environment, tmp_path):
    with zipfile.ZipFile(build_wheel(project, environment, tmp_path)) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
        requirements = list(map(Requirement, email.message_from_bytes(archive.read(name)).get_all("Requires-Dist")))

    def admits(python, name, version):
        return all(
            each.specifier.contains(version)
            for each in requirements
            if each.name == name and (not each.marker or each.marker.evaluate({"python_version": python, "extra": ""}))
        )

    assert admits("3.8", "torch", "2.0.1+cpu")
    releases = ("2.2.5", "2.3.3", "2.4.0", "2.6.6")
    assert [each for each in releases if admits("3.8", "pytorch-lightning", each)] == ["2.3.3"]
    assert [each for each in releases if admits("3.11", "pytorch-lightning", each)] == ["2.3.3", "2.4.0", "2.6.6"]

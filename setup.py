"""Builds the overlay, and the ``.pth`` file that starts its import hook."""

from pathlib import Path

from setuptools import find_namespace_packages, setup
from setuptools.command.build_py import build_py

# `site` reads these files in name order, and an editable install's `__editable__*.pth` must come first.
PTH_NAME = "lightning_ipu.pth"
PTH_LINE = r"import sys; exec('try: import lightning_ipu\nexcept Exception: pass')" + "\n"


class BuildWithHook(build_py):
    def run(self):
        super().run()
        folder = Path(self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / PTH_NAME).write_text(PTH_LINE, encoding="ascii")


setup(
    name="pytorch-lightning-ipu",
    version="0.1.0",
    description="Graphcore IPU support for PyTorch Lightning, with a strict PopTorch emulator",
    long_description=(Path(__file__).parent / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.8",
    package_dir={"": "src"},
    packages=find_namespace_packages("src", exclude=["*.egg-info", "*__pycache__"]),
    package_data={"lightning_ipu": ["py.typed"], "poptorch_emulator": ["py.typed"]},
    install_requires=[
        "pytorch-lightning>=2.3",
        # Real PopTorch lives on Python 3.8 and torch 2.0.1. For Lightning 2.4, pip would replace that torch.
        "pytorch-lightning<2.4; python_version < '3.9'",
        "torch>=2.0.1",
        "lightning-utilities>=0.10",
        "numpy",
    ],
    extras_require={"examples": ["scikit-learn"]},
    cmdclass={"build_py": BuildWithHook},
)

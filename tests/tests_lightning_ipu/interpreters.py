"""Fresh interpreters and scratch environments, for what happens at start-up and on import."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
ROOTS = ("pytorch_lightning", "lightning.pytorch")
#: Source for a script. The weight's gradient is 1, so each of the four updates lowers it by 1.
TRAIN = """
def train(root, **arguments):
    import importlib, torch

    pl = importlib.import_module(root)

    class Slope(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch, batch_idx):
            return self.weight * batch.mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1.0)

    model = Slope()
    trainer = pl.Trainer(barebones=True, max_epochs=1, devices=1, **arguments)
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(8), batch_size=2))
    assert model.weight.item() == -4
    return trainer
"""


def run(*command, cwd, check=True, **variables):
    """Runs with none of this process's switches, only those in ``variables``."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("POPTORCH_", "LIGHTNING_IPU_", "PYTHONPATH", "GIT_"))
    }
    environment = {**inherited, **{name: str(value) for name, value in variables.items()}}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert not (check and done.returncode), f"{command[:3]} failed:\n{done.stdout}\n{done.stderr}"
    return done


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return folder


def commit_all(folder):
    run("git", "init", "--quiet", cwd=folder)
    for setting in ("user.name=Test", "user.email=test@example.com", "commit.gpgsign=false"):
        run("git", "config", *setting.split("="), cwd=folder)
    run("git", "add", "--all", cwd=folder)
    run("git", "commit", "--quiet", "--message", "Start", cwd=folder)
    return run("git", "rev-parse", "HEAD", cwd=folder).stdout.strip()


class Environment:
    """Sees this environment's packages but runs none of its ``.pth`` files, so our package is not in it."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.python = folder / "bin" / "python"
        self.site_packages = folder / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages"
        (self.site_packages / "stack.pth").write_text(sysconfig.get_paths()["purelib"] + "\n")

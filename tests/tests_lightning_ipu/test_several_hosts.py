"""Real processes on the loopback interface, each with two emulated replicas."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from tests_lightning_ipu import two_hosts
from tests_pytorch.helpers.ipu import Regressor, ipu_trainer, loader

pytestmark = pytest.mark.emulator
PROGRAM = ["-m", two_hosts.__name__]


def environment(**variables):
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **variables}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def launcher(name):
    if name == "torchrun":
        address = ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
        return [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", *address]
    assert shutil.which("mpirun"), "This test needs Open MPI: install openmpi-bin, or run `make test`."
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2", sys.executable]


@pytest.mark.parametrize("name", ["torchrun", "mpirun"])
def test_two_processes_of_two_replicas_equal_one_of_four(name, tmp_path):
    expected = two_hosts.run(tmp_path / "one", replicas=4)
    expected["metrics"]["train_loss"] = expected["last_losses"].mean()  # each process has one of the last two batches
    folder = tmp_path / "two"
    subprocess.run([*launcher(name), *PROGRAM, str(folder)], env=environment(), check=True, timeout=300)

    results = [torch.load(folder / f"{rank}.pt") for rank in range(2)]
    for rank, result in enumerate(results):
        for key in ("weights", "metrics", "steps"):
            torch.testing.assert_close(result[key], expected[key], atol=1e-6, rtol=1e-6)
        assert result["distinct"] == [72]
        assert result["collectives"] == {"ranks": [2, rank, 0], "broadcast": "from 1", "gathered": [1, 2], "mean": 1.5}
    assert results[0]["metrics"]["samples"] == 25
    predictions = torch.cat([result["predictions"] for result in results])
    torch.testing.assert_close(predictions.sort(0).values, expected["predictions"].sort(0).values)
    assert sorted(os.listdir(folder)) == ["0.pt", "1.pt", "last.ckpt", "lightning_logs"]
    assert os.listdir(folder / "lightning_logs") == ["version_0"]


def test_processes_whose_data_and_hooks_differ(tmp_path):
    command = [*launcher("torchrun"), "-m", "tests_lightning_ipu.uneven_hosts", str(tmp_path)]
    subprocess.run(command, env=environment(), check=True, timeout=300)
    assert sorted(path.stem for path in tmp_path.glob("*.passed")) == ["0", "1"]


def test_a_process_that_dies_fails_the_other_and_spares_the_checkpoint(tmp_path):
    # Started by hand, since a launcher would stop the survivor itself.
    shared = {"OMPI_COMM_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = [sys.executable, *PROGRAM, str(tmp_path), "dies"]
    processes = [
        subprocess.Popen(command, env=environment(OMPI_COMM_WORLD_RANK=str(rank), **shared)) for rank in range(2)
    ]
    try:
        assert processes[1].wait(timeout=300) == -9
        assert processes[0].wait(timeout=60) != 0
    finally:
        for process in processes:
            process.kill()
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 5


def test_processes_that_cannot_find_each_other_say_what_to_set(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(MisconfigurationException, match="Process 0 of 2 .* Set MASTER_ADDR"):
        ipu_trainer().fit(Regressor(), loader())

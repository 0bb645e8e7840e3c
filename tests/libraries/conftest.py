import pytest
import torch

try:
    import torchvision  # noqa: F401
except RuntimeError:  # its CUDA build beside torch's CPU build. No program here needs its compiled operators
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


@pytest.fixture(autouse=True)
def _offline_in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def pytest_terminal_summary(terminalreporter):
    """The rows of the manual's table."""
    for outcome in ("passed", "failed"):
        for report in sorted(terminalreporter.stats.get(outcome, ()), key=lambda report: report.nodeid):
            if "test_programs" in report.nodeid:
                library, _, name = report.nodeid.partition("[")[2][:-1].partition(": ")
                compiles = dict(report.user_properties).get("compiles", "")
                terminalreporter.line(f"| {library} | {name} | {'Yes' if outcome == 'passed' else 'No'} | {compiles} |")

import pytest
import torch
from pytorch_lightning import plugins


@pytest.mark.parametrize("package", [plugins, plugins.precision])
@pytest.mark.parametrize("name", ["IPUPrecision", "IPUPrecisionPlugin"])
def test_the_exported_plugin_casts_only_floats(package, name):
    assert name in package.__all__
    batch = getattr(package, name)("16-mixed").cast_batch([torch.ones(2), torch.arange(2)])
    assert [tensor.dtype for tensor in batch] == [torch.float16, torch.int64]

"""Which versions of PyTorch are accepted, on import and by pip."""

import runpy
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from torch.torch_version import TorchVersion

from attnkit._torch import internals

tomllib = pytest.importorskip("tomllib")  # from Python 3.11 on
PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
FOR_PIP = Requirement(*PROJECT["optional-dependencies"]["torch"]).specifier


@pytest.mark.parametrize(
    "version", ["2.10.0a0+b558c986e8.nv25.11", "2.10.0.dev20251101+cu128", "2.10.0", "3.0.0rc1"]
)
def test_pre_releases_count_as_their_release(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    assert runpy.run_path(internals.__file__)["torch"] is torch
    assert FOR_PIP.contains(version, prereleases=True)


@pytest.mark.parametrize("version", ["2.9.1", "2.9.0a0+145a3a7bda.nv25.10"])
def test_older_ones_are_refused(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    with pytest.raises(ImportError, match=r"needs PyTorch 2\.10 or later"):
        runpy.run_path(internals.__file__)
    assert not FOR_PIP.contains(version, prereleases=True)

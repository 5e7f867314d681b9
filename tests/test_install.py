"""The wheel that ATTNKIT_TEST_WHEEL names, installed with nothing but its dependencies."""

import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import attnkit

SOURCES = Path(__file__).parents[1] / "python"


@pytest.fixture(scope="module")
def wheel():
    if not os.environ.get("ATTNKIT_TEST_WHEEL"):
        pytest.skip("needs ATTNKIT_TEST_WHEEL, which `make test` sets")
    return Path(os.environ["ATTNKIT_TEST_WHEEL"]).resolve()


def link_dependencies(distribution, site_packages):
    """Lends this environment's copies, so that nothing is downloaded."""
    for requirement in map(Requirement, distribution.requires or []):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        dependency = metadata.distribution(requirement.name)
        for name in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
            if not (site_packages / name).exists():
                (site_packages / name).symlink_to(dependency.locate_file(name))
        link_dependencies(dependency, site_packages)


def run(*command, folder):
    """Returns what it printed. It runs with none of this checkout's settings."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "ATTNKIT"))}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_wheel_holds_the_python_package_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")}
    information = {n for n in names if n.startswith(f"attnkit-{attnkit.__version__}.dist-info/")}
    modules = {str(path.relative_to(SOURCES)) for path in SOURCES.rglob("*.py")}
    assert names - information == modules | {"attnkit/_native.so", "attnkit/py.typed"}
    assert any(name.endswith("/LICENSE") for name in information)
    assert "-py3-none-linux" in wheel.name
    assert wheel.stat().st_size < 60e6  # with every architecture too


def test_the_installed_wheel_passes_its_self_check_with_numpy_alone(wheel, tmp_path):
    venv.create(tmp_path, symlinks=True)
    python = tmp_path / "bin" / "python"
    site_packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": tmp_path}))
    (distribution,) = metadata.distributions(path=[str(wheel)])
    link_dependencies(distribution, site_packages)
    pip = sys.executable, "-m", "pip", "--python", python
    run(*pip, "install", "--no-index", "--no-compile", wheel, folder=tmp_path)

    lines = run(python, "-m", "attnkit", folder=tmp_path).splitlines()
    report = [" ".join(line.split()) for line in lines]
    assert f"library {site_packages.resolve()}/attnkit/_native.so" in report
    assert {"torch not installed", "jax not installed"} <= set(report)
    assert report[-2].startswith("numpy cpu float32 ok")
    assert report[-1] == "OK"

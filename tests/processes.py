"""Runs a script in a fresh interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import attnkit


def run_python(script):
    package_root = str(Path(attnkit.__file__).parents[1])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([package_root, *sys.path])}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()

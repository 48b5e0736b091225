import subprocess
import sys

import pytest
import torch
from helpers import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_demo_runs_when_installed_outside_the_checkout(route, tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    run(sys.executable, "-m", "venv", "venv")
    package = f"git+{ROOT.as_uri()}#egg=hf_timestamp[demo]"
    if route == "wheel":
        run("venv/bin/pip", "wheel", "--quiet", "--no-deps", f"git+{ROOT.as_uri()}")
        package = f"{next(tmp_path.glob('*.whl'))}[demo]"
    run("venv/bin/pip", "install", "--quiet", f"torch=={torch.__version__.split('+')[0]}", package)
    output = run("venv/bin/hf-timestamp", "demo", "--max-steps", "2", "--max-eval-contexts", "8")
    assert "shuffled dates" in output and "[2020-01-01]" in output
    assert (tmp_path / "hf-timestamp-demo/modeling_timestamp.py").exists()

"""`scripts/test-gpu` itself, on CPU tensors and with only the packages that it is said to need."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch", reason="needs the torch extra")

ABSENT = ["ray", "vllm", "transformers", "pytest", "hypothesis"]


def test_it_checks_and_measures_every_route_without_ray_vllm_or_pytest(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))")
    script = Path(__file__).parents[2] / "scripts" / "test-gpu"
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path), "OMP_NUM_THREADS": "1"}
    command = [script, "--device", "cpu", "--job-mib", "12", "--rounds", "1"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert re.findall(r"^\| (.+?)(?: \| [\d.]+ GB/s \([\d.]+x\)){2} \|$", result.stdout, re.MULTILINE) == [
        "Pinned copy",
        "Save",
        "Verified copy alone",
        "Load",
        "Load beside a busy model",
        "Load from a page-locked arena",
    ]
    assert "There is no pytest" in result.stdout

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("target", "count"), [("frames", 4000), ("manager", 4000), ("pool", 500), ("pool-with-disk", 300)]
)
def test_hostile_input_ends_no_process(target, count, tmp_path):
    command = [sys.executable, "-m", "tests.net.fuzz", target, "0", str(count), str(tmp_path)]
    # Each thread's own malloc arena would take 64 MiB of the capped address space.
    variables = os.environ | {"MALLOC_ARENA_MAX": "2"}
    result = subprocess.run(command, cwd=Path(__file__).parents[2], env=variables, capture_output=True, timeout=240)
    assert result.returncode == 0, result.stderr.decode()[-3000:]

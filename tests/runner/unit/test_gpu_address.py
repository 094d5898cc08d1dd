"""A node of a cluster looks for its GPUs' devices before anything else has asked NVML."""

import json
import os
import subprocess
import sys

from harness import FIXTURES, made_up_gpus

PROGRAM = "from gpumatrix.machine.gpus import Gpu, address; print(address(Gpu('GPU-0000', '', '90', 0)).minor)"


def test_the_address_is_found_in_a_new_process(tmp_path):
    (gpus := tmp_path / "gpus.json").write_text(json.dumps(made_up_gpus(1, minor=3)))
    env = os.environ | {"PYTHONPATH": str(FIXTURES / "fakes"), "FAKE_GPUS": str(gpus)}
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], env=env, text=True) == "3\n"

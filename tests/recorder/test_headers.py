"""The recorder builds without NVIDIA's headers, so its idea of their structs is checked against them."""

import os
import subprocess

import nvidia
import pytest
from support import ROOT


@pytest.mark.parametrize("version", nvidia.CUPTI)
def test_record_layouts_match_the_headers(version):
    packages = [nvidia.CUPTI[version], nvidia.NVTX, *nvidia.CUDA_HEADERS]
    include = ":".join(str(nvidia.package(package) / "include") for package in packages)
    command = ["cargo", "test", "-p", "cuflow-recorder", "--lib", "--", "--ignored", "match_the_headers"]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"CUFLOW_INCLUDE": include}, capture_output=True, text=True
    )
    assert "1 passed" in done.stdout, done.stdout + done.stderr

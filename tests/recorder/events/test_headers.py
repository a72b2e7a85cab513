"""The recorder builds without NVIDIA's headers, so its idea of their structs is checked against them."""

import os
import subprocess

import nvidia
import pytest
from support import ROOT


def assert_passes(test, packages):
    include = ":".join(str(nvidia.package(package) / "include") for package in packages)
    # Of the whole workspace, which is built already. One crate alone would get other features, and be built again.
    command = ["cargo", "test", "--workspace", "--lib", "--", "--ignored", test]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"CUFLOW_INCLUDE": include}, capture_output=True, text=True
    )
    assert "1 passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("version", nvidia.CUPTI)
def test_record_layouts_match_the_headers(version):
    assert_passes("match_the_headers", [nvidia.CUPTI[version], nvidia.NVTX, *nvidia.CUDA_HEADERS])


@pytest.mark.parametrize("version", ["12.8", "13.0", "13.5"])
def test_profiling_structs_match_the_headers(version):
    assert_passes("profiling_structs", [nvidia.CUPTI[version], *nvidia.CUDA_HEADERS])


def test_every_function_of_the_newest_cuda_is_recorded_or_known_to_be_quick():
    assert_passes("every_function_in_the_headers", [list(nvidia.CUPTI.values())[-1]])

import subprocess
import sys
import textwrap
from pathlib import Path

import nvidia
import pytest
from jobs import job_starter
from recorded import record
from support import made_once

HERE = Path(__file__).resolve().parent


def build(output, source, *flags):
    output.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["g++", "-std=c++17", "-O1", "-w", "-pthread", HERE / source, "-o", output, *flags], check=True)
    return output


@pytest.fixture(scope="session")
def build_client(tmp_path_factory):
    """Builds a program against NVIDIA's NVTX headers and cuflow.h."""
    includes = [f"-I{nvidia.package(nvidia.NVTX)}/include", f"-I{HERE.parents[1]}/recorder/include"]

    def built(name):
        return made_once(tmp_path_factory, name, lambda it: build(it / name, f"{name}.cpp", *includes, "-ldl")) / name

    return built


@pytest.fixture(scope="session")
def client(build_client):
    return build_client("nvtx_client")


@pytest.fixture
def library(tmp_path):
    include = nvidia.package(nvidia.NVTX) / "include"
    return build(tmp_path / "library.so", "nvtx_library.cpp", f"-I{include}", "-shared", "-fPIC")


@pytest.fixture
def slow_disk(tmp_path):
    return build(tmp_path / "slow_disk.so", "slow_disk.cpp", "-shared", "-fPIC", "-ldl")


@pytest.fixture(scope="session")
def doubles(tmp_path_factory):
    """Folders that each hold one library, to be mixed on LD_LIBRARY_PATH."""
    return made_once(tmp_path_factory, "doubles", build_doubles)


def build_doubles(root):
    libraries = {
        "driver-12": ("libcuda.so.1", "double_driver.cpp", "-DVERSION=12080"),
        "driver-13": ("libcuda.so.1", "double_driver.cpp", "-DVERSION=13000"),
        "device": ("libcuda.so.1", "double_device.cpp"),
        "cupti-12": ("libcupti.so.12", "double_cupti.cpp", "-DVERSION=26"),
        "cupti-13": ("libcupti.so.13", "double_cupti.cpp", "-DVERSION=130001"),
        "nvml": ("libnvidia-ml.so.1", "double_nvml.cpp"),
        "cupti-too-new": ("libcupti.so.13", "double_cupti.cpp", "-DVERSION=130500", "-DTOO_NEW"),
    }
    for folder, (name, source, *flags) in libraries.items():
        build(root / folder / name, source, "-shared", "-fPIC", f"-Wl,-soname,{name}", *flags)
    (root / "checkpoint").mkdir()
    (root / "checkpoint/libcheckpoint.so").symlink_to(root / "device/libcuda.so.1")


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def with_doubles(run, doubles):
    """Records Python code that has everything in double.py at hand."""

    def recorded(code, libraries=("driver-13", "cupti-13"), **options):
        variables = {"LD_LIBRARY_PATH": ":".join(str(doubles / name) for name in libraries), "PYTHONPATH": HERE}
        code = "import os, signal\nfrom double import *\n" + textwrap.dedent(code)
        return record(run, sys.executable, "-c", code, **variables | options)

    return recorded


@pytest.fixture
def start_job(run, doubles):
    with job_starter(run, doubles) as start:
        yield start

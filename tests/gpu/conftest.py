import os
import shutil
import subprocess
from pathlib import Path

import nvidia
import pytest
from recorded import Recording, environment
from support import CUFLOW


def listed(name):
    return [path for path in os.environ.get(name, "").split(":") if path]


def short(path):
    return "/".join(Path(path).parts[-2:])


@pytest.fixture(scope="session", autouse=True)
def gpu():
    if "CUFLOW_TEST_GPU" not in os.environ:
        pytest.skip("needs a GPU: run tests/gpu/run")


@pytest.fixture(scope="session", params=listed("CUFLOW_TEST_CUPTI") or ["12.8", "13.0"], ids=short)
def cupti(request):
    if request.param in nvidia.CUPTI:
        return next(nvidia.package(nvidia.CUPTI[request.param]).glob("lib/libcupti.so.*"))
    return request.param


@pytest.fixture
def whole_graphs(cupti):
    if ".so.12" in str(cupti):
        pytest.skip("--graphs whole needs CUPTI 13")
    return ["--graphs", "whole"]


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    def built(name, *flags):
        output, source = tmp_path_factory.mktemp(name) / name, Path(__file__).with_name(f"{name}.cu")
        subprocess.run(["nvcc", "-std=c++17", "-arch=native", source, *flags, "-o", output], check=True)
        return output

    return built


@pytest.fixture(scope="session", params=listed("CUFLOW_TEST_KNOWN") or ["built"], ids=short)
def program(request, build):
    return build("known", "-lcuda") if request.param == "built" else request.param


@pytest.fixture(scope="session", params=listed("CUFLOW_TEST_PRODUCTION") or ["built"], ids=short)
def production(request, build):
    return build("production") if request.param == "built" else request.param


@pytest.fixture
def start_production(tmp_path, production):
    """Records it in the background, and returns once it has printed its first line."""
    children = []

    def started(arguments, options, **variables):
        command = [CUFLOW, "record", "-o", tmp_path / "run", *options, "--", production, *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        children.append(subprocess.Popen(command, env=environment(**variables), **pipes))
        children[-1].stdout.readline()
        return children[-1], Recording(tmp_path / "run")

    yield started
    for child in children:
        child.terminate()
        child.communicate()


@pytest.fixture(scope="session", params=listed("CUFLOW_TEST_MEMORY") or ["built"], ids=short)
def memory(request, build):
    return build("memory", "-g", "-lcuda") if request.param == "built" else request.param


@pytest.fixture(scope="session")
def nsys():
    return os.environ.get("CUFLOW_TEST_NSYS") or shutil.which("nsys") or pytest.skip("needs nsys, or CUFLOW_TEST_NSYS")

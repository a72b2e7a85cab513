"""`record`, `env` and `doctor`, as a user meets them."""

import ctypes.util
import subprocess
import urllib.request

import pytest
from recorded import Recording, environment, record
from support import CUFLOW, cuflow, query


def test_record_ends_with_what_where_and_next(tmp_path, client):
    done = cuflow("record", "-o", "my run", "--", client, "burst", 1200, cwd=tmp_path)
    lines = done.stderr.splitlines()
    assert done.stdout == ""
    assert lines[0].startswith("cuflow: recorded 1,200 NVTX events from 1 process in my run (")
    assert lines[1].startswith("cuflow: no GPU work was recorded. Th")
    assert lines[2:] == ["cuflow: next: cuflow open 'my run'"]


def test_record_can_go_on_to_serve_the_recording(run, client):
    no_browser = {name: value for name, value in environment().items() if "DISPLAY" not in name and name != "BROWSER"}
    command = [CUFLOW, "record", "-o", run, "--open", "--", client, "burst", "5"]
    with subprocess.Popen(command, env=no_browser, stdout=subprocess.PIPE, text=True) as serving:
        address = serving.stdout.readline().strip()
        assert address.startswith("http://127.0.0.1:")
        trace = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address + "trace").read()
        serving.terminate()
    (run / "served.pftrace").write_bytes(trace)
    assert query(run / "served.pftrace", "select count(*) as n from slice") == [[{"n": 5}]]


def test_the_program_keeps_its_streams_and_status(run):
    done = cuflow("record", "-o", run, "sh", "-c", "cat; echo err >&2; exit 7", input="in", status=7)
    assert done.stdout == "in"
    assert done.stderr.startswith("err\ncuflow: nothing was recorded")


def test_runs_get_a_folder_each_unless_told_otherwise(tmp_path, client):
    for _ in range(2):
        cuflow("record", "--", client, "burst", 1, cwd=tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cuflow-1", "cuflow-2"]
    again = cuflow("record", "-o", "cuflow-1", "--", client, "burst", 2, cwd=tmp_path).stderr
    assert "recorded 2 NVTX events" in again
    assert "also holds 1 file from before" in again


def test_a_program_that_changes_folder_still_records_here(tmp_path, client):
    cuflow("record", "-o", "run", "--", "sh", "-c", f"cd / && {client} burst 3", cwd=tmp_path)
    assert Recording(tmp_path / "run").counts("ranges") == (3,)


def test_what_would_fail_later_fails_before_the_program_runs(run, tmp_path):
    assert "cannot run no-such-program" in record(run, "no-such-program", status=2).done.stderr
    assert not run.exists()
    (tmp_path / "file").touch()
    for option, words in ("-o", "cannot write in"), ("--library-dir", "name one with --library-dir"):
        done = cuflow("record", option, tmp_path / "file/below", "--", "echo", "ran", status=2, cwd=tmp_path)
        assert done.stdout == ""
        assert words in done.stderr


def test_a_damaged_library_is_unpacked_again(run, client, tmp_path):
    record(run, "true", CUFLOW_LIBRARY_DIR=tmp_path / "lib")
    libraries = {path: path.read_bytes() for path in (tmp_path / "lib").iterdir()}
    for library in libraries:
        library.write_bytes(b"")
    assert record(run, client, "burst", 1, CUFLOW_LIBRARY_DIR=tmp_path / "lib").counts("ranges") == (1,)
    assert [path.read_bytes() == whole for path, whole in libraries.items()] == [True, True]


def test_another_injected_tool_is_named(run):
    assert "/nsight/libTool.so" in record(run, "true", CUDA_INJECTION64_PATH="/nsight/libTool.so").done.stderr


def test_env_can_be_evaluated_by_a_shell(tmp_path, client):
    folder = tmp_path / "it's a $folder"
    subprocess.run(["sh", "-ec", 'eval "$("$0" env -o "$1")"; "$2" burst 5', CUFLOW, folder, client], check=True)
    assert Recording(folder).counts("ranges") == (5,)


def test_ranks_that_share_a_folder_get_a_labelled_file_each(run, client):
    launchers = ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"]
    ranks = [
        subprocess.Popen(
            [CUFLOW, "record", "-o", run, "--", client, "burst", str(rank + 1)],
            env=environment(**{"SLURM_PROCID": 99, launchers[rank % 4]: rank}, CUFLOW_HOST=f"node{rank // 4}.lab"),
        )
        for rank in range(8)
    ]
    assert [rank.wait() for rank in ranks] == [0] * 8
    found = [(process["rank"], process["host"], process["ranges"]) for process in Recording(run).check()["processes"]]
    assert found == [(rank, f"node{rank // 4}.lab", rank + 1) for rank in range(8)]
    assert [file.name.rsplit("-", 1)[0] for file in Recording(run).files] == [f"node{r // 4}-rank{r}" for r in range(8)]


def test_no_other_variable_reaches_the_file(run, client):
    [file] = record(run, client, "burst", 1, SLURM_JOB_ID="job-4711", API_TOKEN="hunter2").files
    assert b"job-4711" in file.read_bytes()
    assert b"hunter2" not in file.read_bytes()


def doctor(doubles, *libraries, status, **variables):
    variables = environment(LD_LIBRARY_PATH=":".join(str(doubles / name) for name in libraries), **variables)
    return cuflow("doctor", status=status, env=variables).stdout


def test_doctor_records_a_kernel(doubles):
    report = doctor(doubles, "driver-13", "cupti-13", status=0)
    assert "CUPTI 13.0, on a driver for CUDA 13.0" in report
    assert report.endswith("This machine can record.\n")


def test_doctor_names_what_is_wrong(doubles):
    assert "cuInit failed with CUDA_ERROR_NO_DEVICE" in doctor(doubles, "driver-13", status=1, DOUBLE_HAS_NO_DEVICE=1)
    assert "pip install" in doctor(doubles, "driver-13", status=1, CUFLOW_CUPTI="/nowhere/libcupti.so.13")


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="this machine has an NVIDIA driver")
def test_doctor_without_a_driver(doubles):
    assert "no NVIDIA driver" in doctor(doubles, status=1)


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="this machine has an NVIDIA driver")
def test_a_missing_driver_is_named_before_a_pause(run, client):
    assert "no NVIDIA driver" in cuflow("record", "-o", run, "--paused", "--", client, "burst", 10).stderr

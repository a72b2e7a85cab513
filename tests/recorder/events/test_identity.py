"""What a recording says of its process: its run, its rank and its command line."""

import subprocess
import sys

import pytest
from jobs import recording_variables
from recorded import Recording, environment, record
from support import cuflow

SECRETS = ["--token=hf_SECRET", "postgres://user:SECRET@db", "-pSECRET", "--config", "SECRET.py"]
START = "import ctypes, os; ctypes.CDLL(os.environ['CUDA_INJECTION64_PATH']).InitializeInjection()"


def printed(run, *options, **variables):
    done = cuflow("env", "-o", run, "--format", "plain", *options, env=environment(**variables))
    return dict(line.split("=", 1) for line in done.stdout.splitlines())


def test_one_record_is_one_run_and_env_sets_none(run, client):
    for _ in range(2):
        record(run, "sh", "-c", f"{client} burst 1; {client} burst 1")
    assert sorted(process["run"] for process in Recording(run).check()["processes"]) == [1, 1, 2, 2]
    assert ("CUFLOW_RUN" in printed(run), printed(run, CUFLOW_RUN=7)["CUFLOW_RUN"]) == (False, "")


def test_only_a_run_that_keep_can_drop_is_warned_of(run, client, start_job):
    def warnings(*options):
        return [cuflow(command, "-o", run, *options, *rest).stderr for command, *rest in (["env"], ["record", "true"])]

    record(run, client, "burst", 1)
    start_job("--rotate", "64KiB").do("work('step', 30000)")
    assert not any("may drop" in said for said in warnings("--keep", "1GiB"))
    record(run, client, "burst", 1, options=["--rotate", "1MiB"])
    assert all("holds 1 segment" in said and "--keep 1GiB may drop" in said for said in warnings("--keep", "1GiB"))
    assert not any("may drop" in said for said in warnings())


@pytest.mark.parametrize("how", [["-c", START], ["train.py"]])
def test_no_value_of_the_command_line_reaches_the_file(run, tmp_path, how):
    (tmp_path / "train.py").write_text(START)
    recording = record(run, sys.executable, *how, *SECRETS, cwd=tmp_path, CUFLOW_FULL_COMMAND=1)
    assert b"SECRET" not in recording.files[0].read_bytes()
    kept = f"{sys.executable} {how[0]} --token -p --config"
    assert recording.check(status=None)["processes"][0]["command"] == kept
    assert f"command, without its values: {kept}\n" in cuflow("check", run, status=None).stdout


def test_the_whole_command_line_is_kept_and_shown_if_asked_for(run):
    recording = record(run, sys.executable, "-c", START, *SECRETS, options=["--full-command"])
    [process] = recording.check(status=None)["processes"]
    assert process["command"].endswith(" ".join(SECRETS)) and "SECRET" not in process["name"]
    assert "the whole command line is in the files" in recording.done.stderr
    assert "command, kept whole: " in cuflow("check", run, status=None).stdout


def test_a_batch_script_is_not_one_of_its_jobs_tasks(run, client):
    summary = record(run, client, "burst", 1, SLURM_JOB_ID=7, SLURM_PROCID=0, SLURM_NTASKS=8).check()
    assert (summary["findings"], summary["missing_ranks"]) == ([], [])


@pytest.mark.parametrize("nodes, devices", [(1, 3), (2, 4), (4, 2), (4, 1)])
def test_lightnings_workers_have_their_global_ranks(run, client, nodes, devices):
    variables = recording_variables(run, SLURM_JOB_ID=7, WORLD_SIZE=nodes * devices)
    for rank in range(nodes * devices):
        own = {"NODE_RANK": str(rank // devices), "LOCAL_RANK": str(rank % devices)}
        subprocess.run([client, "burst", str(rank + 1)], env=variables | own, check=True)
    found = [(process["rank"], process["ranges"]) for process in Recording(run).check()["processes"]]
    assert found == [(rank, rank + 1) for rank in range(nodes * devices)]

"""However a program ends, it ends as it would untraced, and its events are saved or reported missing."""

import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
from jobs import kill_steady_client, recording_variables
from recorded import Recording, record
from support import CUFLOW, check


def start(*command, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*map(str, command)], text=True, **pipes | options)


@pytest.mark.parametrize("pause_ms", [0, 600])
@pytest.mark.parametrize(("ending", "status"), [("_exit", 0), ("kill", -9), ("abort", -6), ("own-handler", 42)])
def test_a_sudden_end_loses_no_range(run, client, ending, status, pause_ms):
    recording = record(run, client, ending, pause_ms, status=status)
    assert recording.counts("ranges", "open", "finished") == (1003, 3, False)
    assert list(run.iterdir()) == recording.files
    opened = [(event["name"], event["args"].get("domain")) for event in recording.slices("nvtx") if event["args"]]
    assert opened == [("old, in a domain", "library"), ("old", None), ("new", None)]


def test_without_record_the_hidden_file_holds_the_end(run, client, tmp_path):
    file, _ = killed_without_record(run, client)
    assert check(file)["ranges"] == 1003
    alone = check(shutil.copy(file, tmp_path), status=1)
    assert (alone["ranges"], alone["finished"]) == (500, False)


def killed_without_record(run, client):
    subprocess.run([client, "kill", "600"], env=recording_variables(run))
    [file] = Recording(run).files
    return file, file.with_name(f".{file.name}.slots")


def test_a_cut_hidden_file_is_not_taken_for_whole(run, client):
    file, hidden = killed_without_record(run, client)
    os.truncate(hidden, 16 << 10)
    assert check(file, status=1)["ranges"] == 500


def test_zeros_in_place_of_the_last_chunk_are_damage(run, client):
    file, _ = killed_without_record(run, client)
    data = file.read_bytes()
    file.write_bytes(data[: data.rindex(b"\xcfchk")].ljust(len(data), b"\0"))
    assert check(file, status=1)["damaged"] == 1


def test_a_kill_between_the_trailer_and_the_trim_is_no_damage(run, client):
    [file] = record(run, client, "different", 100).files
    os.truncate(file, 64 << 10)
    assert Recording(run).counts("ranges", "damaged", "finished", status=1) == (100, 0, False)


def test_a_pipe_in_place_of_the_hidden_file_is_ignored(run, client):
    file, hidden = killed_without_record(run, client)
    hidden.unlink()
    os.mkfifo(hidden)
    assert check(file, status=1)["ranges"] == 500


def test_an_older_copy_of_the_hidden_file_hides_nothing(run, client, tmp_path):
    with start(client, "wait", 1000, env=recording_variables(run)) as program:
        program.stdout.readline()
        time.sleep(0.1)
        [hidden] = run.glob(".*.slots")
        older = hidden.read_bytes()
        program.communicate("\n")
    [file] = Recording(run).files
    os.truncate(file, file.stat().st_size - 1)
    hidden.write_bytes(older)
    assert check(file, status=1)["ranges"] == 1006


@pytest.mark.parametrize(("count", "status"), [(3000, 0), (16_000, 1)])
def test_the_outermost_open_ranges_survive_a_kill(run, client, count, status):
    recording = record(run, client, "many-open", count, status=-9)
    assert recording.counts("open", status=status)[0] >= 3000
    assert recording.slices("nvtx")[0]["name"] == "0"


def test_a_killed_process_has_its_tables_twice_too(run, client):
    [file] = record(run, client, "kill", 0, status=-9).files
    file.write_bytes(file.read_bytes().replace(b"nvtx_client", b"damaged ...", 1))
    assert check(file, status=1)["processes"][0]["name"] == "nvtx_client"


def test_kills_at_random_moments_lose_and_repeat_nothing(tmp_path, client):
    chance = random.Random(1)
    for attempt in range(int(os.environ.get("CUFLOW_TEST_KILLS", 12))):
        run = tmp_path / f"run{attempt}"
        done, numbers = kill_steady_client(client, run, chance.uniform(0, 0.15))
        assert numbers == list(range(1, len(numbers) + 1))
        assert done <= len(numbers) <= done + 100
        assert check(run)["damaged"] == 0
        shutil.rmtree(run)
        run.with_suffix(".json").unlink()


def test_a_running_program_can_be_read(run, client):
    with start(client, "wait", 0, env=recording_variables(run)) as program:
        program.stdout.readline()
        summary = check(run, status=1)
        assert (summary["ranges"], summary["open"], summary["finished"]) == (6, 1, False)
        assert "still running" in summary["findings"][0]
        program.communicate("\n")
    assert Recording(run).counts("ranges", "open", "finished") == (6, 0, True)


def test_forked_children_get_a_file_only_if_they_record(run, client):
    recording = record(run, client, "fork")
    assert recording.done.stdout.split() == ["0", "0", str(signal.SIGTERM.value)]
    assert len(recording.files) == 2
    parent, child = recording.slices("nvtx")
    assert (parent["name"], parent["args"]) == ("parent", {})
    assert (child["name"], child["args"]) == ("from the parent's string", {"domain": "library"})
    assert parent["pid"] != child["pid"]
    assert recording.counts("finished") == (False,)


def test_the_programs_own_fork_handlers_may_record(run, client):
    recording = record(run, client, "own-fork-handlers", timeout=20)
    assert recording.done.stdout == "0\n0\n"
    assert recording.names("nvtx") == {"prepare": 2, "parent": 2, "child": 2}
    assert len(recording.files) == 3


def test_a_fork_that_runs_no_handlers(run, client):
    recording = record(run, client, "bare-fork", timeout=20)
    assert (recording.done.stdout, recording.names("nvtx")) == ("0\n", {"tick": 1, "child": 1})


def test_forks_while_another_thread_records(run, client):
    recording = record(run, client, "fork-under-load", timeout=60)
    assert recording.done.stdout.split() == ["0"] * 30
    assert recording.names("nvtx")["child"] == 30


def test_exec_keeps_both_programs(run, client):
    recording = record(run, client, "exec")
    assert sorted(process["ranges"] for process in recording.check()["processes"]) == [3, 4]


def test_the_writer_does_not_keep_a_program_alive(run, client):
    assert record(run, client, "pthread_exit", timeout=20).counts("ranges", "finished") == (1, True)


def test_a_program_may_close_every_descriptor(run, client):
    recording = record(run, client, "close-all")
    assert recording.done.stdout == "0\n"
    assert recording.counts("ranges", "finished") == (200_001, True)


def test_a_deleted_folder_stops_only_the_recording(run, client):
    with start(client, "wait", 100_000, env=recording_variables(run)) as program:
        program.stdout.readline()
        shutil.rmtree(run)
        stdout, stderr = program.communicate("\n")
    assert (program.returncode, stdout, stderr.count("\n")) == (0, "", 1)
    assert "stopped recording" in stderr


@pytest.mark.parametrize(("limit", "message"), [(0, "not recording"), (8 << 20, "stopped recording")])
def test_a_file_that_cannot_grow_stops_only_the_recording(run, client, limit, message):
    def restrict():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    variables = recording_variables(run)
    done = subprocess.run(
        [client, "different", "2000000"], env=variables, preexec_fn=restrict, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.count("\n")) == (0, 1)
    assert message in done.stderr
    assert "File too large" in done.stderr
    if limit:
        summary = check(run, status=1)
        assert summary["ranges"] > 0
        assert any("File too large" in finding for finding in summary["findings"])
    else:
        assert list(run.iterdir()) == []


def test_a_slow_disk_costs_events_that_are_counted(run, client, slow_disk):
    recording = record(run, client, "different", 500_000, LD_PRELOAD=slow_disk, STALL_SECONDS=2, CUFLOW_MEMORY_KIB=1024)
    ranges, dropped, finished = recording.counts("ranges", "dropped", "finished", status=1)
    assert (ranges + dropped, dropped > 0, finished) == (500_000, True, True)


def test_an_exit_does_not_wait_long_for_a_stuck_disk(run, client, slow_disk):
    recording = record(run, client, "different", 50_000, LD_PRELOAD=slow_disk, STALL_SECONDS=3600, timeout=60)
    assert recording.counts("ranges", "finished") == (50_000, False)


def test_a_folder_that_turns_read_only_stops_only_the_recording(run, client):
    # Root may write anywhere, unless it gives that up.
    as_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    with start(*as_user, client, "wait", 100_000, env=recording_variables(run, "--rotate", "64KiB")) as program:
        program.stdout.readline()
        run.chmod(0o555)
        stderr = program.communicate("\n")[1]
    run.chmod(0o755)
    assert (program.returncode, stderr.count("\n"), "Permission denied" in stderr) == (0, 1, True)
    assert any("Permission denied" in finding for finding in check(run, status=1)["findings"])


def test_a_message_to_a_closed_stderr_does_not_kill(run, client):
    reader, writer = os.pipe()
    os.close(reader)
    variables = recording_variables(run) | {"CUFLOW_API": "nonsense"}
    assert subprocess.run([client, "burst", "1"], env=variables, stderr=writer).returncode == 0
    os.close(writer)


def test_a_sleeping_grandchild_is_not_waited_for(run, client):
    script = f"""
        (sleep 20 | {client} wait 0 >{run}/ready &) >/dev/null 2>&1
        until [ -s {run}/ready ]; do sleep 0.01; done
        exit 5
    """
    with start(CUFLOW, "record", "-o", run, "--", "sh", "-c", script, start_new_session=True) as command:
        _, stderr = command.communicate(timeout=15)
        os.killpg(command.pid, signal.SIGKILL)
    assert command.returncode == 5
    assert "still running" in stderr


COUNT_SIGNALS = """
import signal, sys, time
seen = []
signal.signal(int(sys.argv[1]), lambda *_: seen.append(1))
print("ready", flush=True)
while not seen:
    time.sleep(0.01)
time.sleep(0.5)
sys.exit(10 + len(seen))
"""


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_the_program_gets_each_signal_once(run, send, number):
    program = [sys.executable, "-c", COUNT_SIGNALS, number.value]
    with start(CUFLOW, "record", "-o", run, "--", *program, start_new_session=True) as command:
        command.stdout.readline()
        send(command.pid, number)
        assert command.wait(timeout=20) == 11


@pytest.mark.parametrize("setting", ["own process group", "ignored on entry"])
def test_a_signal_to_the_job_arrives_once_however_the_program_is_set_up(run, setting):
    code = "import os; os.setpgid(0, 0)" * (setting == "own process group") + COUNT_SIGNALS

    def prepare():
        os.setsid()
        signal.signal(signal.SIGINT, signal.SIG_IGN if setting == "ignored on entry" else signal.SIG_DFL)

    program = [sys.executable, "-c", code, signal.SIGINT.value]
    with start(CUFLOW, "record", "-o", run, "--", *program, preexec_fn=prepare) as command:
        command.stdout.readline()
        os.killpg(command.pid, signal.SIGINT)
        assert command.wait(timeout=20) == 11


def test_ctrl_c_ends_both_and_keeps_the_recording(run, client):
    def as_in_a_terminal():
        os.setsid()
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with start(CUFLOW, "record", "-o", run, "--", client, "wait", 0, preexec_fn=as_in_a_terminal) as command:
        command.stdout.readline()
        os.killpg(command.pid, signal.SIGINT)
        assert command.wait(timeout=20) == -signal.SIGINT
        assert "recorded 6 NVTX events" in command.stderr.read()


@pytest.mark.parametrize("traps", ["", "trap '' HUP PIPE;"])
def test_the_program_inherits_the_same_ignored_signals(run, traps):
    def ignored(*wrapper):
        command = ["sh", "-c", f'{traps} exec "$@" grep SigIgn /proc/self/status', "sh", *wrapper]
        mask = subprocess.run(command, capture_output=True, text=True).stdout.split()[1]
        return int(mask, 16) & 0x7FFFFFFF

    assert ignored(CUFLOW, "record", "-o", run, "--") == ignored()

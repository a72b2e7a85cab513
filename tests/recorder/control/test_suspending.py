"""`suspend` and `resume` against a double of the driver: no failure may leave a process locked."""

import os
import signal
import subprocess

import pytest
from recorded import environment
from support import cuflow

RUNNING, LOCKED, SUSPENDED, FAILED = "0123"


@pytest.fixture
def sleeper():
    with subprocess.Popen(["sleep", "60"]) as process:
        yield process
        process.kill()


@pytest.fixture
def order(tmp_path, doubles, sleeper):
    """Returns the state in which the command leaves the process, and what it says."""

    def ordered(command, state, status, driver="device", **variables):
        (tmp_path / "state").write_text(state)
        variables = environment(LD_LIBRARY_PATH=doubles / driver, DOUBLE_STATE=tmp_path / "state", **variables)
        done = cuflow(command, sleeper.pid, status=status, env=variables)
        return (tmp_path / "state").read_text(), done.stderr

    return ordered


@pytest.mark.parametrize("before", [RUNNING, LOCKED, SUSPENDED])
@pytest.mark.parametrize("command, after", [("suspend", SUSPENDED), ("resume", RUNNING)])
def test_each_command_reaches_its_state_from_any_despite_signals(order, command, before, after):
    assert order(command, before, 0, DOUBLE_INTERRUPTS=1)[0] == after


@pytest.mark.parametrize(
    "command, before, fails, after, words",
    [
        ("suspend", RUNNING, "Lock=801", RUNNING, "has ever used CUPTI"),
        ("suspend", RUNNING, "Lock=600", RUNNING, "Raise --timeout"),
        ("suspend", RUNNING, "Checkpoint=2", RUNNING, "It is running as before"),
        ("suspend", RUNNING, "Checkpoint=999 Unlock=999", LOCKED, "Its CUDA calls are waiting"),
        ("suspend", "", "", "", "it has not started CUDA"),
        ("resume", SUSPENDED, "Restore=2", SUSPENDED, "nothing is lost"),
        ("resume", FAILED, "", FAILED, "must be started again"),
    ],
)
def test_a_failure_is_explained_and_undone(order, command, before, fails, after, words):
    state, said = order(command, before, 2, DOUBLE_FAILS=fails)
    assert state == after
    assert words in said


def test_an_old_driver_is_named(order):
    assert "came with driver 570" in order("suspend", RUNNING, 2, driver="driver-12")[1]


def test_a_process_that_cannot_answer_is_not_asked(order, sleeper):
    sleeper.send_signal(signal.SIGSTOP)
    os.waitpid(sleeper.pid, os.WUNTRACED)
    assert "kill -CONT" in order("suspend", RUNNING, 2)[1]
    sleeper.kill()
    sleeper.wait()
    assert "no such process" in order("suspend", RUNNING, 2)[1]

"""The time between steps does not depend on how many there are."""

import pytest
from simulated import MS, Cuda
from support import cuflow, report
from synthetic import write
from test_whatif import host_phase, whatif

LOOPS = pytest.mark.parametrize(("steps", "breaks"), [(3, ()), (8, ()), (12, (4, 8)), (200, ())])


def solve(cuda):
    cuda.launch("solve", 4 * MS), cuda.sync()


def loading(folder, steps, breaks=()):
    def load(cuda, number):
        cuda.work(200 * MS * (number in breaks)), host_phase(cuda, "load", 6 * MS)

    return write(folder / f"{steps}.cuflow", Cuda().loop(solve, steps, load).trace)


@LOOPS
def test_in_a_report(tmp_path, steps, breaks):
    run = loading(tmp_path, steps, breaks)
    assert report("budget", run)[0]["between_steps_ns"] == 6 * MS
    assert "Another 6.00 ms passes between one step and the next." in cuflow("report", run).stdout


@LOOPS
def test_in_a_prediction(tmp_path, steps, breaks):
    assert whatif(loading(tmp_path, steps, breaks), "--scale host:load=0.5")["gain_ns"] == pytest.approx(3 * MS, abs=10)


def test_a_longer_run_is_no_slower(tmp_path):
    said = cuflow("diff", loading(tmp_path, 8), loading(tmp_path, 200)).stdout
    assert "+0.0%, which is the same" in said and "6.00 ms 6.00 ms 0 ns between steps" in " ".join(said.split())


def test_one_stall_between_steps_is_forgiven_once(tmp_path):
    def run(stall):
        cuda = Cuda().loop(solve, 8, lambda cuda, number: cuda.work(MS // 10 + stall * (number == 5)))
        return write(tmp_path / f"{stall}.cuflow", cuda.trace)

    said = cuflow("diff", run(0), run(19 * MS), "--fail-above", "5%").stdout
    assert "+0.0% without a one-off stall" in " ".join(said.split())

"""Archives of processes that are running or were killed."""

import os
import shutil
import signal
import subprocess

from recorded import Recording
from support import check, cuflow
from test_endings import recording_variables, start
from test_parquet import Tables, convert


def counts(*inputs, status):
    summary = check(*inputs, status=status)
    return summary["ranges"], summary["open"], summary["finished"]


def test_a_running_program_is_kept_and_never_counts_twice(run, client, tmp_path):
    out = tmp_path / "early.cuflow.zst"
    with start(client, "wait", 0, env=recording_variables(run)) as program:
        program.stdout.readline()
        assert "its process is still running" in cuflow("archive", run, "-o", out, "--remove").stderr
        assert counts(out, status=1) == counts(out, run, status=1) == (6, 1, False)
        program.communicate("\n")
    assert counts(run, status=0) == (6, 0, True)
    assert counts(out, run, status=1) == (6, 0, False)


def test_a_killed_program_goes_with_its_hidden_file(run, client, tmp_path):
    out = tmp_path / "killed.cuflow.zst"
    subprocess.run([client, "kill", "600"], env=recording_variables(run))
    assert len(os.listdir(run)) == 2
    [recording] = Recording(run).files
    alone = shutil.copy(recording, tmp_path)
    assert "cannot tell" in cuflow("archive", alone, "-o", tmp_path / "alone.cuflow.zst", "--remove").stderr
    assert os.path.exists(alone)

    cuflow("archive", run, "-o", out)
    assert counts(out, run, status=0) == (1003, 3, False)
    cuflow("archive", run, "-o", out, "--remove")
    assert os.listdir(run) == []
    assert counts(out, status=0) == (1003, 3, False)


def test_a_running_program_and_its_later_self_count_once_in_parquet(run, client, tmp_path):
    out = tmp_path / "job.cuflow.zst"
    with start(client, "wait", 0, env=recording_variables(run)) as program:
        program.stdout.readline()
        cuflow("archive", run, "-o", out)
        early = convert(tmp_path / "fleet/early.parquet", out)
        program.communicate("\n")
    late = convert(tmp_path / "fleet/late.parquet", run)
    ranges = "select name, duration_ns, unfinished from unique_ranges order by all"
    assert len(early(ranges)) == len(late(ranges)) == 6
    assert Tables(tmp_path / "fleet/*.parquet")(ranges) == late(ranges)
    # The later sight holds all that the early one did, though in other chunks.
    cuflow("archive", run, "-o", out)


def test_ranges_that_are_timed_again_count_once_in_parquet(run, client, tmp_path):
    early = tmp_path / "early.cuflow.zst"
    with start(client, "steady", 0, env=recording_variables(run)) as program:
        while int(program.stdout.readline()) < 5000:
            pass
        # Its latest ranges are now only in its hidden file.
        program.send_signal(signal.SIGSTOP)
        cuflow("archive", run, "-o", early)
        program.send_signal(signal.SIGCONT)
        # This returns once it has written them itself.
        cuflow("ctl", run, "stop")
        program.kill()
    before, after = convert(tmp_path / "fleet/early.parquet", early), convert(tmp_path / "fleet/late.parquet", run)
    assert before("select count(*) from unique_ranges") == before("select count(live_ns) from ranges")
    counts = "select name, count(*) from unique_ranges group by 1 order by 1"
    assert Tables(tmp_path / "fleet/*.parquet")(counts) == after(counts)

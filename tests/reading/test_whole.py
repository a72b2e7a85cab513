"""What keeps `check` from calling a trace whole: launches with no GPU work, missing ranks, and an export's losses."""

import gzip
import json
import sqlite3
from contextlib import closing

import pytest
from support import ROOT, check, corpus, cuflow, report
from synthetic import CALL, DROPPED, GAP, GRAPH_RUN, LAST_SEEN, SKIPPED, Process, write

US, MS, S = 10**3, 10**6, 10**9
RECORDER, NSIGHT, TORCH = "cuflow 0.1.0", "Nsight Systems 2025.1", "torch.profiler"


def steps(producer, ran=lambda id: True, count=40, wait="cudaDeviceSynchronize", launch="cudaLaunchKernel", unit=MS):
    """A launch every `unit`, and a wait after every fifth. `ran` says whose work is in the trace."""
    app = Process(producer=producer, wall=10**18)
    for id in range(1, count + 1):
        app.call(id * unit, id * unit + 5, id, launch)
        if ran(id):
            app.kernel(id * unit + 10, id * unit + unit // 4, id)
        if wait and id % 5 == 0:
            app.call(id * unit + 20, id * unit + unit // 2, None, wait)
    return app


@pytest.fixture
def judge(tmp_path):
    def read(*processes, options=(), chunk_rows=7):
        summary = check(write(tmp_path / "run.cuflow", *processes, chunk_rows=chunk_rows), *options, status=None)
        assert bool(summary["missing_work"]) == any("missing GPU work" in line for line in summary["findings"])
        return summary

    return read


@pytest.mark.parametrize("producer", [RECORDER, NSIGHT, TORCH])
@pytest.mark.parametrize("wait", ["cudaDeviceSynchronize", "cudaStreamSynchronize", "cudaMemcpy", None])
@pytest.mark.parametrize("launch", ["cudaLaunchKernel", "cuLaunchKernelEx", "cudaGraphLaunch"])
def test_work_that_never_arrives_or_stops_is_a_finding(judge, producer, wait, launch):
    none = judge(steps(producer, lambda id: False, wait=wait, launch=launch))
    assert none["missing_work"] == 40 and none["findings"][0].endswith("the trace has none of its kernels")
    half = judge(steps(producer, lambda id: id <= 20, wait=wait, launch=launch))
    assert half["missing_work"] == 20 and half["findings"][0].endswith("the first is at 20.000 ms")
    assert judge(steps(producer, wait=wait, launch=launch))["findings"] == []


@pytest.mark.parametrize("producer", [RECORDER, NSIGHT, TORCH])
def test_a_hole_is_counted_exactly_and_follows_the_selection(judge, producer):
    app = steps(producer, lambda id: not 11 <= id <= 20)
    assert judge(app)["missing_work"] == 10
    assert judge(app, options=["--from", "14.5ms"])["missing_work"] == 5
    assert judge(app, options=["--from", "25ms"])["findings"] == []


def test_one_launch_counts_if_the_device_was_waited_for(judge):
    lost = [judge(steps(producer, lambda id: id != 12))["missing_work"] for producer in (RECORDER, NSIGHT, TORCH)]
    assert lost == [1, 1, 1]


def call(app, at, name, id=None, result=0, thread=None):
    app.event(CALL, at, at + 5, id, {3: thread or app.pid, 6: app.symbol(name), 8: result})


def idle_launches(app, name="cudaLaunchKernel", **options):
    """Ten calls with no work, between two launches that have some."""
    for number in range(10):
        call(app, 12 * MS + 500 * US + number * 10, name, 100 + number, **options)


BEFORE, AFTER = 12 * MS + 400 * US, 12 * MS + 600 * US
HARMLESS = {
    "failed": lambda app: idle_launches(app, result=9),
    "empty copies": lambda app: (
        idle_launches(app, "cudaMemcpyAsync"),
        [(call(app, AFTER + id, "cudaMemcpyAsync", id), app.copy(13 * MS, 13 * MS + 1, id)) for id in range(200, 210)],
    ),
    "a few empty copies and no others": lambda app: [
        call(app, BEFORE + id, "cudaMemcpy", id) for id in range(100, 105)
    ],
    "host functions": lambda app: idle_launches(app, "cudaLaunchHostFunc"),
    "captured on another thread": lambda app: (
        call(app, BEFORE, "cudaStreamBeginCapture"),
        idle_launches(app, thread=5),
        call(app, AFTER, "cudaStreamEndCapture", result=901),
    ),
    "captures that overlap": lambda app: (
        [call(app, BEFORE + at, name) for at, name in enumerate(["cuStreamBeginCapture"] * 2 + ["cuStreamEndCapture"])],
        idle_launches(app),
        call(app, AFTER, "cuStreamEndCapture"),
    ),
    "capture begun before the trace": lambda app: (idle_launches(app), call(app, AFTER, "cudaStreamEndCapture")),
    "graphs traced whole": lambda app: (
        idle_launches(app, "cudaGraphLaunch"),
        [app.work(GRAPH_RUN, AFTER + id, AFTER + id + 1, id) for id in range(100, 110)],
    ),
    "an empty graph": lambda app: call(app, BEFORE, "cudaGraphLaunch", 100),
    "driver calls inside": lambda app: [app.call(i * MS + 1, i * MS + 4, i, "cuLaunchKernel") for i in range(1, 41)],
}


@pytest.mark.parametrize("producer", [RECORDER, NSIGHT])
@pytest.mark.parametrize("case", HARMLESS)
def test_calls_that_run_nothing_are_no_finding(judge, producer, case):
    app = steps(producer)
    HARMLESS[case](app)
    assert judge(app)["findings"] == []


@pytest.mark.parametrize("producer", [RECORDER, NSIGHT, TORCH])
@pytest.mark.parametrize("name", ["cudaMemcpy", "cudaMemcpyAsync", "cuMemcpyHtoDAsync_v2"])
def test_copies_that_never_arrive_are_a_finding(judge, producer, name):
    app = steps(producer)
    idle_launches(app, name)
    summary = judge(app)
    assert summary["missing_work"] == 10 and summary["findings"][0].endswith("10 copy calls with no copy on the GPU")


@pytest.mark.parametrize("wait", ["cudaDeviceSynchronize", "cudaStreamSynchronize"])
def test_a_few_scattered_kernels_among_many_are_a_finding(judge, wait):
    app = steps(TORCH, lambda id: id not in (200, 300, 400, 500), 1000, wait)
    assert judge(app, chunk_rows=4096)["missing_work"] == 4


def test_a_capture_excuses_only_its_own_launches(judge):
    app = steps(NSIGHT, lambda id: not 21 <= id <= 30)
    HARMLESS["captured on another thread"](app)
    assert judge(app)["missing_work"] == 10


@pytest.mark.parametrize("producer", [NSIGHT, TORCH])
def test_work_that_is_queued_when_a_profiler_stops_is_a_note(judge, producer):
    app = Process(producer=producer)
    for id in range(300):
        app.call(id * MS, id * MS + 5, id)
        if id < 100:
            app.kernel(3 * id * MS + 10, 3 * (id + 1) * MS, id)
    summary = judge(app)
    assert summary["findings"] == []
    assert summary["notes"] == ["no GPU work: 200 launches that ran beyond an edge of the trace, or ran nothing"]


def test_scattered_launches_lack_work_only_if_a_wait_shows_that_they_ran(judge):
    waited, queued = (steps(NSIGHT, lambda id: id % 3 != 2, 300, wait) for wait in ("cudaDeviceSynchronize", None))
    assert judge(waited, chunk_rows=4096)["missing_work"] > 80
    assert judge(queued, chunk_rows=4096)["missing_work"] == 0


def test_a_window_may_be_shorter_than_the_queue(judge):
    app = steps(TORCH, lambda id: False, wait=None)
    app.kernel(MS, 20 * MS, 0)
    assert judge(app)["findings"] == []


def test_a_few_kernels_may_be_cut_off_at_the_very_end_but_not_many(judge):
    def lost(count):
        app = steps(TORCH, lambda id: id <= 40 - count, unit=US)
        app.call(-S, -S + 5, None, "cudaMalloc")
        return judge(app)["missing_work"]

    assert (lost(3), lost(10)) == (0, 10)


def test_each_window_between_gaps_has_its_own_edges(judge):
    app = steps(TORCH, lambda id: not 36 <= id <= 45, count=80, wait=None)
    app.note(GAP, "between cycles", start=45 * MS + 100, end=46 * MS - 100)
    assert judge(app)["missing_work"] == 0
    assert judge(steps(TORCH, lambda id: not 36 <= id <= 45, count=80, wait=None))["missing_work"] == 10


def test_a_killed_process_lacks_only_its_last_seconds_unless_more_is_missing(judge):
    def killed(last):
        app = steps(RECORDER, lambda id: id <= last, count=100, unit=100 * MS)
        app.note(LAST_SEEN, "", start=10 * S + 90 * MS, end=10 * S + 90 * MS)
        return judge(app)

    assert (killed(90)["findings"], killed(50)["missing_work"] >= 25) == ([], True)


def test_a_snapshot_may_begin_with_launches_whose_work_it_dropped(judge):
    app = Process(producer=RECORDER, wall=10**18)
    for id in range(1, 41):
        app.call(60 * S + id * MS, 60 * S + id * MS + 5, id)
        if id > 5:
            app.kernel(60 * S + id * MS + 10, 60 * S + id * MS + 20, id)
    assert judge(app)["findings"] == []


def test_work_behind_a_hang_or_a_crash_is_not_missing_too(judge):
    for end in (
        lambda app: app.pending(22 * MS, 21),
        lambda app: call(app, 41 * MS, "cudaStreamSynchronize", result=700),
    ):
        app = steps(RECORDER, lambda id: id <= 20, wait=None)
        end(app)
        app.range(0, 60 * S, "main")
        assert judge(app)["missing_work"] == 0


@pytest.mark.parametrize("chunk_rows", [4096, 5])
def test_every_command_warns_of_missing_work_in_short_and_long_traces(tmp_path, chunk_rows):
    path = write(tmp_path / "run.cuflow", steps(NSIGHT, lambda id: not 400 < id <= 600, 1000), chunk_rows=chunk_rows)
    for command in ["report"], ["convert", "-o", tmp_path / "out.pftrace"], ["dump"]:
        done = cuflow(*command, path)
        assert "made 200 launches with no kernel" in done.stdout + done.stderr


def test_a_torch_profiler_trace_with_no_kernels_is_not_whole(tmp_path):
    names = (["cudaLaunchKernel"] * 5 + ["cudaDeviceSynchronize"]) * 8
    common = {"ph": "X", "cat": "cuda_runtime", "pid": 1, "tid": 1, "dur": 5}
    events = [common | {"name": name, "ts": 100 * id, "args": {"correlation": id}} for id, name in enumerate(names, 1)]
    (tmp_path / "trace.json").write_text(json.dumps({"schemaVersion": 1, "traceEvents": events}))
    assert check(tmp_path / "trace.json", status=1)["missing_work"] == 40


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/fixtures/**/*.cuflow")), ids=lambda path: path.stem)
def test_no_real_recording_lacks_work(path):
    assert check(path, status=None)["missing_work"] == 0


def test_no_real_trace_lacks_work():
    paths = [*corpus().glob("kineto/**/*.json.gz"), *corpus().glob("nsys/*.sqlite")]
    assert {check(path, status=None)["missing_work"] for path in paths if "train" not in path.name} == {0}


def test_real_traces_are_not_whole_without_their_later_kernels(tmp_path):
    trace = json.loads(gzip.decompress((corpus() / "kineto/b200-overlap.json.gz").read_bytes()))
    starts = sorted(event["ts"] for event in trace["traceEvents"] if event.get("cat") == "kernel")
    trace["traceEvents"] = [e for e in trace["traceEvents"] if e.get("cat") != "kernel" or e["ts"] < starts[400]]
    (tmp_path / "torch.json").write_text(json.dumps(trace))
    (tmp_path / "nsys.sqlite").write_bytes((corpus() / "nsys/two-processes-nccl.sqlite").read_bytes())
    with closing(sqlite3.connect(tmp_path / "nsys.sqlite")) as database:
        database.executescript("drop table CUPTI_ACTIVITY_KIND_KERNEL")
    assert check(tmp_path / "torch.json", status=1)["missing_work"] == 368
    assert check(tmp_path / "nsys.sqlite", status=1)["missing_work"] > 3000


def job(folder, ranks, world_size=8, producer=RECORDER, wall=10**18):
    folder.mkdir(exist_ok=True)
    for rank in ranks:
        app = Process(100 + rank, "node", rank, wall=wall, world_size=world_size, producer=producer)
        app.launch(0, 1, 10, 20)
        write(folder / f"{wall}-{rank}.cuflow", app)
    return folder


def test_a_folder_that_lacks_ranks_is_not_whole_unless_ranks_were_chosen(tmp_path):
    folder = job(tmp_path / "run", [0])
    summary = check(folder, status=1)
    assert summary["findings"] == ["only 1 of 8 ranks is here: ranks 1-7 have no file"]
    assert summary["missing_ranks"] == [1, 2, 3, 4, 5, 6, 7]
    assert "only 1 of 8 ranks" in cuflow("report", folder).stdout
    assert check(folder, "--rank", "0")["missing_ranks"] == []
    assert "The trace is whole." in cuflow("check", job(folder, range(8))).stdout


def test_named_files_and_other_tools_traces_may_be_part_of_a_job(tmp_path):
    [named] = job(tmp_path / "run", [3]).iterdir()
    for path, fate in (named, "were not given"), (job(tmp_path / "torch", [3], producer=TORCH), "have no file"):
        shown = cuflow("check", path).stdout
        assert f"only 1 of 8 ranks is here: ranks 0-2, 4-7 {fate}" in shown and "is whole" not in shown


def test_one_run_does_not_fill_in_for_the_ranks_of_another(tmp_path):
    folder = job(job(tmp_path / "run", [0, 1], 2), [0], 2, wall=2 * 10**18)
    assert check(folder, status=1)["findings"] == ["only 1 of 2 ranks of run 2 is here: rank 1 has no file"]


def test_an_archive_of_a_job_still_lacks_its_ranks(tmp_path):
    cuflow("archive", job(tmp_path / "run", [0, 2], 3), "-o", tmp_path / "job.cuflow.zst")
    assert check(tmp_path / "job.cuflow.zst", status=1)["missing_ranks"] == [1]


def lossy(tmp_path):
    app = steps(RECORDER)
    app.note(DROPPED, 'the "pool" was full', count=5)
    return write(tmp_path / "run.cuflow", app)


def cut(tmp_path):
    path = write(tmp_path / "run.cuflow", steps(RECORDER), chunk_rows=7)
    path.write_bytes(path.read_bytes()[:-100])
    return path


def damaged(tmp_path):
    path = write(tmp_path / "run.cuflow", steps(RECORDER), chunk_rows=7)
    content = bytearray(path.read_bytes())
    content[-30] ^= 1
    path.write_bytes(content)
    return path


def untimed(tmp_path):
    app = steps(RECORDER)
    app.launch(41 * MS, 41, 0, -1)
    return write(tmp_path / "run.cuflow", app)


def no_kernels(tmp_path):
    return write(tmp_path / "run.cuflow", steps(NSIGHT, lambda id: False))


def few_ranks(tmp_path):
    return job(tmp_path / "run", [0, 1])


@pytest.mark.parametrize("make", [lossy, cut, damaged, untimed, no_kernels, few_ranks])
def test_an_export_has_the_findings_of_its_source(tmp_path, make):
    source = check(path := make(tmp_path), status=1)
    for name in "first.json", "second.json.gz":
        cuflow("convert", path, "-o", tmp_path / name)
        export = check(path := tmp_path / name, status=1)
        assert len(export["findings"]) == len(source["findings"])
        assert all(
            line.endswith(original) for line, original in zip(export["findings"], source["findings"], strict=True)
        )
        assert export["dropped"] == source["dropped"]


@pytest.mark.parametrize("suffix", ["json", "pftrace"])
@pytest.mark.parametrize("name", ["paused", "replay", "metrics"])
def test_a_pause_is_no_idle_time_in_an_export(tmp_path, name, suffix):
    source = ROOT / f"tests/fixtures/{name}.cuflow"
    if name == "paused":
        app = steps(RECORDER)
        app.note(GAP, "recording was switched off", start=1, end=MS)
        app.note(GAP, "recording was switched off", start=41 * MS, end=9 * S)
        app.call(9 * S, 9 * S + 5, 99), app.kernel(9 * S + 10, 9 * S + MS, 99)
        source = write(tmp_path / "run.cuflow", app)

    def figures(path):
        return [report("gpu", path)[0]["idle_ns"], len(report("steps", path))]

    expected = figures(source)
    for output in tmp_path / f"first.{suffix}", tmp_path / f"second.{suffix}":
        cuflow("convert", source, "-o", output)
        assert figures(source := output) == pytest.approx(expected, rel=0.02)


def test_an_export_says_what_was_left_out_and_a_selection_is_no_loss(tmp_path):
    app = steps(RECORDER)
    app.note(SKIPPED, "odd rows", count=3)
    path = write(tmp_path / "run.cuflow", app)
    for options in [], ["--exclude", "kernel"], ["--exclude", "gpu_memcpy"], ["--to", "20ms"]:
        cuflow("convert", path, "-o", tmp_path / "out.json", *options)
        assert any(line.endswith("skipped 3 records: odd rows") for line in check(tmp_path / "out.json")["notes"])

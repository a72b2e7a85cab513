"""The sections of `cuflow report`, on traces whose figures are known."""

import csv
import io
import json
import os
import random
import subprocess

import pytest
from support import CUFLOW, ROOT, cuflow, report
from synthetic import DROPPED, GAP, GRAPH_RUN, KERNEL, MEMCPY, MEMSET, SPAN, Process, write

MS = 1_000_000
TRAIN = ROOT / "tests/fixtures/train.cuflow"
HOSTILE = ['"q\\', "a\nb", "\x01\x1b[2J\u202e", b"\xff", "</script><img src=x>", "=cmd()", " @SUM(A1)", "x" * 65536]


def pick(rows, *keys):
    return [tuple(row[key] for key in keys) for row in rows]


def causes(gpu):
    return {key[5:-3]: time for key, time in gpu.items() if key.startswith("idle_") and key != "idle_ns" and time}


@pytest.fixture
def save(tmp_path):
    return lambda *processes, **options: write(tmp_path / "run.cuflow", *processes, **options)


def test_kernel_statistics_are_exact_and_join_processes(save):
    first, second = Process(1), Process(2)
    second.kernel(0, 4950, name="other")
    for number in range(100):
        (first if number % 2 else second).kernel(number * 1000, number * 1000 + number, name="_Z5saxpyifPfS_")
    keys = "name", "short_name", "count", "total_ns", "share", "mean_ns", "median_ns", "p99_ns", "min_ns", "max_ns"
    assert pick(report("kernels", save(first, second)), *keys) == [
        ("other", "other", 1, 4950, 0.5, 4950, 4950, 4950, 4950, 4950),
        ("saxpy(int, float, float*, float*)", "saxpy", 100, 4950, 0.5, 49, 49, 98, 0, 99),
    ]


def test_overlapping_kernels_count_once_as_busy_and_untimed_ones_not_at_all(save):
    app = Process()
    for start, end in [(100, 110), (108, 120), (109, 112), (0, -1), (500, 0), (300, 200)]:
        app.kernel(start, end)
    assert pick(report("kernels", save(app)), "count", "total_ns", "occupancy") == [(3, 25, None)]
    assert pick(report("gpu", save(app)), "span_ns", "busy_ns", "idle_ns") == [(20, 20, 0)]
    assert "left out 3 events" in cuflow("report", save(app)).stdout


def test_compute_and_communication_for_each_gpu_of_each_process(save):
    first, second = Process(1, rank=0), Process(2, rank=1)
    first.kernel(0, 50)
    first.kernel(30, 80, name="ncclDevKernel_AllReduce", stream=8)
    first.copy(90, 95)
    first.work(MEMSET, 95, 100)
    first.work(KERNEL, 10, 17, columns={(3, 0): 1})
    second.work(GRAPH_RUN, 0, 40, columns={(3, 3): 5})
    run = save(first, second)
    keys = "rank", "device", "span_ns", "idle_ns", "compute_ns", "comm_ns", "overlap_ns"
    assert pick(report("gpu", run), *keys) == [
        (0, 0, 100, 10, 50, 50, 20),
        (0, 1, 7, 0, 7, 0, 0),
        (1, 0, 40, 0, 40, 0, 0),
    ]
    assert pick(report("ranks", run), "gpus", "gpu_ns", "gpu_seconds") == [(2, 97, 97e-9), (1, 40, 40e-9)]
    assert pick(report("kernels", run, "--rank", "1"), "name", "total_ns") == [("Graph 5", 40)]


def test_copies_have_bandwidth(save):
    app = Process()
    app.copy(0, 250 * MS, size=5 << 30)
    app.copy(300 * MS, 550 * MS, size=5 << 30)
    app.work(MEMCPY, 600 * MS, 600 * MS, columns={6: 4, 7: 2, 8: 3, 9: 1})
    assert pick(report("copies", save(app)), "direction", "source", "destination", "count", "bytes", "gb_per_s") == [
        ("htod", "pinned", "device", 2, 10 << 30, (10 << 30) / 5e8),
        ("dtoh", "device", "pageable", 1, 4, None),
    ]


def test_calls_and_launches(save):
    app = Process()
    for number in range(3):
        app.launch(number * 10, number, 100 + number * 20, 110 + number * 20)
    app.call(1, 4, 0, "cuLaunchKernel", driver=True)
    app.launch(200, 3, 199, 203)
    app.kernel(300, 310)
    assert pick(report("api", save(app)), "name", "api", "count", "total_ns") == [
        ("cudaLaunchKernel", "runtime", 4, 20),
        ("cuLaunchKernel", "driver", 1, 3),
    ]
    keys = "count", "unlinked", "skewed", "median_delay_ns", "max_delay_ns", "mean_queue_depth", "max_queue_depth"
    assert pick(report("launches", save(app)), *keys) == [(4, 1, 1, 105, 120, 1.5, 3)]


def test_idle_time_is_split_by_cause_and_summed_by_what_the_host_did(save):
    app, category = Process(), {8: "cpu_op", 3: 100}
    for step in range(10):
        at, number = step * 1000, step * 2
        app.range(at, at + 1000, f"step {step}")
        app.range(at, at + 300, "load")
        app.call(at + 100, at + 150, name="cudaMalloc")
        app.call(at + 110, at + 140, name="cuMemAlloc", driver=True)
        app.event(SPAN, at + 400, at + 505, None, {6: "aten::linear", **category})
        app.event(SPAN, at + 450, at + 505, None, {6: "aten::mm", **category})
        app.launch(at + 500, number, at + 510, at + 600)
        app.launch(at + 520, number + 1, at + 602, at + 990)
        app.call(at + 530, at + 1000, name="cudaStreamSynchronize")
        app.call(at, at + 900, name="cudaEventSynchronize", thread=7)
    [gpu] = report("gpu", save(app))
    assert causes(gpu) == {"host": 9 * 450, "allocation": 9 * 50, "launch": 9 * 10, "sync": 9 * 10, "queued": 20}
    assert pick(report("idle", save(app)), "cause", "phase", "activity", "idle_ns") == [
        ("host", "load", None, 9 * 250),
        ("host", "step", None, 9 * 100),
        ("host", "step", "aten::linear", 9 * 100),
        ("allocation", "load", "cudaMalloc", 9 * 50),
        ("launch", "step", "cudaLaunchKernel", 9 * 10),
        ("sync", "step", "cudaStreamSynchronize", 9 * 10),
        ("queued", None, None, 20),
    ]
    assert 'host code in "load"' in cuflow("report", save(app), "--section", "gpu").stdout


def test_a_thread_with_no_phase_is_idle_in_that_of_the_thread_it_works_for(save):
    app = Process()
    app.range(0, 100, "forward")
    app.launch(0, 1, 5, 50)
    app.range(100, 300, "backward")
    app.launch(200, 2, 205, 250, thread=7)
    assert pick(report("idle", save(app)), "phase", "idle_ns") == [("backward", 100), ("forward", 50), ("backward", 5)]


def test_a_gap_longer_than_a_threads_history_keeps_its_sums(save):
    app, count = Process(), 40_000
    app.launch(0, 1, 5, 10)
    for number in range(1, count + 1):
        app.range(number * 10, number * 10 + 3, "ab"[number % 2])
    app.launch(count * 10 + 10, 2, count * 10 + 15, count * 10 + 20)
    rows = pick(report("idle", save(app)), "phase", "idle_ns")
    assert rows == [(None, 7 * count), ("b", 3 * count // 2), ("a", 3 * count // 2), (None, 5)]


def test_time_that_was_not_recorded_on_purpose_is_not_idle(save):
    app = Process()
    for window in range(5):
        app.launch(window * 100 * MS + 1, window, window * 100 * MS + 10, window * 100 * MS + MS - 20)
        app.note(GAP, "not sampled", start=window * 100 * MS + MS, end=(window + 1) * 100 * MS)
    [gpu] = report("gpu", save(app))
    assert (gpu["paused_ns"], gpu["idle_ns"], causes(gpu)) == (4 * (99 * MS + 10), 4 * 20, {"unknown": 4 * 20})
    assert gpu["busy_share"] > 0.999
    assert report("findings", save(app)) == []
    assert "not whole" not in cuflow("report", save(app)).stdout


def test_a_gpu_is_not_idle_while_it_may_be_running_what_was_launched_in_a_pause(save):
    app = Process()
    app.launch(1, 1, 10, 100 * MS)
    app.note(GAP, "off", start=90 * MS, end=1000 * MS)
    app.launch(1001 * MS, 2, 1400 * MS, 1500 * MS)
    # A window with no work at all is idle.
    app.note(GAP, "off", start=1500 * MS, end=2000 * MS)
    app.note(GAP, "off", start=2100 * MS, end=3000 * MS)
    app.launch(3001 * MS, 3, 3002 * MS, 3100 * MS)
    [gpu] = report("gpu", save(app))
    assert (gpu["paused_ns"], gpu["idle_ns"], causes(gpu)) == (2702 * MS, 100 * MS, {"unknown": 100 * MS})


def test_the_profilers_own_stalls_are_not_the_programs(save):
    def run(name):
        app = Process()
        for step in range(10):
            at = step * 10 * MS
            app.call(at, at + 5 * MS + 20, step)
            app.event(SPAN, at + 10, at + 5 * MS + 10, None, {3: 100, 6: name, 8: "overhead"})
            app.kernel(at + 5 * MS + 20, at + 10 * MS, step)
        return causes(report("gpu", save(app))[0]), pick(report("findings", save(app)), "rule")

    for name in "CUPTI requests a buffer", "CUDA profiling data flush":
        assert run(name) == ({"profiler": 9 * 5 * MS, "launch": 9 * 20}, [])
    assert run("Lazy function loading") == ({"launch": 9 * (5 * MS + 20)}, [("host_stall",)])


def test_steps_that_cross_a_pause_count_only_if_there_are_no_others(save):
    app = Process()
    app.note(GAP, "off", start=1000, end=5000)
    app.range(900, 2000, "step")
    app.range(4000, 5100, "step")
    assert pick(report("ranks", save(app)), "steps", "max_step_ns") == [(2, 1100)]
    assert "No step fits" in cuflow("report", save(app)).stdout
    app.range(5100, 5300, "step")
    assert pick(report("ranks", save(app)), "steps", "max_step_ns") == [(1, 200)]
    assert "No step fits" not in cuflow("report", save(app)).stdout


def test_step_times_and_who_is_waited_for(save):
    ranks = [Process(host=f"node{rank}", rank=rank) for rank in range(3)]
    for rank, app in enumerate(ranks):
        # Clocks that differ by more than the waits do.
        skew = [0, -40, 30][rank]
        for step in range(4):
            at = 1000 * step + 100 + skew
            app.range(at, at + 900 + step, f"ProfilerStep#{step}")
            app.range(at, at + 999, "Optimizer.step#SGD.step")
            app.range(at, at + 999, "log writer")
            app.kernel(at + 100 + [0, 20, 5][rank], at + 800, name="ncclDevKernel_AllReduce")
        app.range(5000, 9000, "ProfilerStep#4", unfinished=True)
    keys = "steps", "median_step_ns", "max_step_ns", "collectives", "came_last", "waited_ns", "waited_for_ns"
    assert pick(report("ranks", save(*ranks)), *keys) == [
        (4, 901, 903, 4, 0, 80, 0),
        (4, 901, 903, 4, 4, 0, 140),
        (4, 901, 903, 4, 0, 60, 0),
    ]


def test_step_times_are_the_gpus_when_the_host_runs_ahead(save):
    app = Process()
    for step in range(5):
        app.range(step * 10, step * 10 + 10, "step")
        app.launch(step * 10, step, step * 100 + 5, step * 100 + 105)
    assert report("ranks", save(app))[0]["median_step_ns"] == 100
    assert "The host ran ahead" in cuflow("report", save(app), "--all").stdout
    assert "The host ran ahead" not in cuflow("report", TRAIN, "--all").stdout


def test_a_step_ends_with_its_queue_and_not_with_a_kernel_beside_it(save):
    app = Process()
    app.launch(0, 1, 1000, 900_000_000, "background", stream=30)
    for step in range(5):
        at, on_gpu = step * 100_000, step * 1_000_000 + 5000
        app.range(at, at + 100_000, "step")
        app.launch(at + 10, 10 * step + 2, on_gpu, on_gpu + 600_000)
        app.launch(at + 20, 10 * step + 3, on_gpu + 600_000, on_gpu + 1_000_000)
        app.launch(at + 30, 10 * step + 4, at + 5000, at + 6000, "aside", stream=20)
    assert report("ranks", save(app))[0]["median_step_ns"] == 1_000_000


def test_a_rare_job_on_another_stream_does_not_end_its_step(save):
    app = Process()
    for step in range(20):
        at = step * 1_000_000
        app.range(at, at + 1_000_000, "step")
        for part in range(20 * (step % 10 == 0)):
            app.launch(
                at + 10 * part, 1000 + at + part, at + 400_000 * part + 500, at + 400_000 * (part + 1), stream=20
            )
        app.launch(at + 1000, step + 1, at + 2000, at + 900_000)
    assert report("ranks", save(app))[0]["median_step_ns"] == 1_000_000


def test_the_overview_of_many_ranks_shows_the_one_that_is_waited_for(save):
    ranks = [Process(rank=rank) for rank in range(20)]
    for rank, app in enumerate(ranks):
        app.kernel(50 * (rank == 17), 100, name="ncclKernel")
    assert "950 ns  rank 17\n" in cuflow("report", save(*ranks), "--all").stdout


def test_collectives_that_never_overlap_suggest_aligning(save):
    ranks = [Process(host=f"node{rank}", rank=rank) for rank in range(2)]
    for rank, app in enumerate(ranks):
        app.kernel(rank * 1000, rank * 1000 + 10, name="ncclKernel")
    assert pick(report("ranks", save(*ranks)), "waited_ns") == [(None,), (None,)]
    assert "--align collectives" in cuflow("report", save(*ranks), "--section", "ranks").stdout


def test_with_no_gpu_work_or_no_calls(save, tmp_path):
    host, gpu = Process(), Process()
    host.call(0, 5, name="cudaGetDeviceCount")
    shown = cuflow("report", save(host)).stdout
    assert "No GPU work was recorded." in shown and "cudaGetDeviceCount" in shown
    assert "no GPU work to judge" in shown
    for section in "idle", "blame":
        assert "No GPU work was recorded." in cuflow("report", save(host), "--section", section).stdout
    assert report("gpu", save(host)) == report("findings", save(host)) == []
    assert cuflow("report", save(host), "--section", "kernels", "--format", "csv").stdout.count("\n") == 1
    cuflow("report", save(Process()), "-o", tmp_path / "empty.html")
    for number in range(100):
        gpu.kernel(number * 100, number * 100 + 10)
    assert causes(report("gpu", save(gpu))[0]) == {"unknown": 99 * 90}
    assert report("api", save(gpu)) == [] and pick(report("findings", save(gpu)), "rule") == [("other_idle",)]


def test_an_incomplete_trace_says_so_in_every_format(save, tmp_path):
    app = Process()
    app.kernel(0, 10)
    app.note(DROPPED, "the pool was full", 12)
    run, said = save(app), "dropped 12 records"
    assert said in cuflow("report", run).stdout
    assert said in cuflow("report", run, "--section", "kernels").stdout
    assert said in json.loads(cuflow("report", run, "--format", "json").stdout)["incomplete"][0]
    for form in ("json", "csv"):
        done = cuflow("report", run, "--section", "kernels", "--format", form)
        assert said in done.stderr and said not in done.stdout
    cuflow("report", run, "-o", tmp_path / "report.html")
    assert said in (tmp_path / "report.html").read_text()

    whole = bytearray(TRAIN.read_bytes())
    assert cuflow("report", TRAIN, "--format", "json").stdout.startswith('{\n  "incomplete": [],')
    whole[len(whole) // 2] ^= 1
    run.write_bytes(whole)
    assert "not whole" in cuflow("report", run).stdout


def test_hostile_names_stay_text(save):
    app = Process(host="\x1b[2J")
    for number, name in enumerate(HOSTILE):
        app.range(number * 10 * MS, number * 10 * MS + 9 * MS, name)
        app.launch(number * 10 * MS + 8 * MS, number, number * 10 * MS + 9 * MS, (number + 1) * 10 * MS - number, name)
    run = save(app)
    assert [row["name"] for row in report("kernels", run)] == [
        name if name != b"\xff" else "\ufffd" for name in HOSTILE
    ]
    for section in ("kernels", "idle", "gpu", "ranks"):
        table, sheet = (
            cuflow("report", run, "--section", section, "--format", form).stdout for form in ("table", "csv")
        )
        assert all(line.isprintable() for line in (table + sheet).split("\n"))
        assert max(map(len, table.split("\n"))) <= 120
        cells = [cell for row in csv.reader(io.StringIO(sheet)) for cell in row]
        assert not any(cell.lstrip().startswith(("=", "@")) for cell in cells)
        assert section != "kernels" or {"'=cmd()", '"q\\', "a\\nb", "x" * 65536} < set(cells)


def test_csv_has_the_rows_and_keys_of_json_and_the_manual_has_every_key():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    for section, rows in json.loads(cuflow("report", TRAIN, "--format", "json").stdout).items():
        if section != "incomplete":
            sheet = csv.DictReader(io.StringIO(cuflow("report", TRAIN, "--section", section, "--format", "csv").stdout))
            whole = [{key: str(value) for key, value in row.items() if type(value) is int} for row in rows]
            assert all(row.items() <= line.items() for row, line in zip(whole, sheet, strict=True))
            assert all(list(row) == sheet.fieldnames for row in rows)
            assert all(f"`{key}`" in manual for key in sheet.fieldnames)


def test_a_selection_narrows_every_figure():
    everything = json.loads(cuflow("report", TRAIN, "--range", "step 10", "--format", "json").stdout)
    counted = json.loads(cuflow("check", TRAIN, "--range", "step 10", "--format", "json").stdout)
    assert sum(row["count"] for row in everything["kernels"]) == counted["kernels"] > 0
    assert everything["gpu"][0]["span_ns"] < 25 * MS


def test_random_traces_agree_with_a_plain_sweep_for_any_thread_count(save):
    dice, processes, expected = random.Random(1), [Process(1), Process(2)], []
    for app in processes:
        now, times = 0, {"work": set(), "ncclKernel": set()}
        for number in range(20_000):
            now += dice.randrange(12)
            start, name = now + dice.randrange(-2, 30), dice.choice(["work", "work", "ncclKernel"])
            end = start + dice.randrange(9)
            app.launch(now, number, start, end, name, thread=dice.randrange(1, 4))
            times[name].update(range(start, end))
            if number % 7 == 0:
                app.range(now, now + dice.randrange(200), dice.choice("abc"), thread=dice.randrange(1, 4))
                app.call(now, now + dice.randrange(50), name=dice.choice(["cudaFree", "cuCtxSynchronize"]), thread=1)
        compute, comm = times.values()
        expected.append((len(compute | comm), len(compute), len(comm), len(compute & comm)))
    run = save(*processes, chunk_rows=1000)
    one, many = (cuflow("report", run, "--format", "json", "--threads", threads).stdout for threads in (1, 5))
    assert one == many
    found = json.loads(one)
    assert pick(found["gpu"], "busy_ns", "compute_ns", "comm_ns", "overlap_ns") == expected
    assert all(sum(causes(gpu).values()) == gpu["idle_ns"] for gpu in found["gpu"])
    assert sum(row["idle_ns"] for row in found["idle"]) == sum(gpu["idle_ns"] for gpu in found["gpu"])


def test_mistakes_are_explained(tmp_path):
    assert "kernels" in cuflow("report", TRAIN, "--section", "kernal", status=2).stderr
    assert "--section" in cuflow("report", TRAIN, "--format", "csv", status=2).stderr
    assert ".html" in cuflow("report", TRAIN, "-o", tmp_path / "report.csv", status=2).stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("format", ["table", "csv", "json"])
def test_a_reader_that_has_seen_enough_is_no_error(tmp_path, format):
    process = Process()
    for index in range(3000):
        process.kernel(10 * index, 10 * index + 5, name=f"kernel_{index}")
    closed, pipe = os.pipe()
    os.close(closed)
    command = [CUFLOW, "report", write(tmp_path / "long.cuflow", process), "--section", "kernels", "--format", format]
    assert subprocess.run(command, stdout=pipe).returncode == 0
    os.close(pipe)

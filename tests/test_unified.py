"""Whose pages moved: attribution, the report's sections and finding, and the exports."""

import random
from collections import Counter

import known
import pytest
from exports import both_formats, convert
from support import ROOT, check, corpus, cuflow, report
from synthetic import write
from synthetic_memory import KIB, MIB, MS, Program, bouncing
from test_parquet import Tables

UNKNOWN = "(no known allocation)"


@pytest.fixture
def moved(tmp_path):
    """The bytes of each allocation."""

    def read(program, *selection, chunk_rows=4096):
        totals = Counter()
        for row in report("unified", write(tmp_path / "run.cuflow", program, chunk_rows=chunk_rows), *selection):
            totals[row["allocation"]] += row["bytes"]
        return totals

    return read


@pytest.fixture
def bounce(tmp_path):
    return write(tmp_path / "bounce.cuflow", bouncing())


def test_a_row_is_an_allocation_and_direction_with_its_causes(bounce):
    keys = "allocation", "direction", "transfers", "bytes", "demanded_bytes", "speculative_bytes", "prefetched_bytes"
    assert [tuple(row[key] for key in keys) for row in report("unified", bounce)] == [
        ("field", "htod", 10, 5 * MIB, 5 * 64 * KIB, 5 * (MIB - 64 * KIB), 0),
        ("field", "dtoh", 5, 5 * MIB, 5 * MIB, 0, 0),
        ("table", "htod", 1, 2 * MIB, 0, 0, 2 * MIB),
    ]
    faults = [
        (row["allocation"], row["kind"], row["count"], row["faults"], row["code"]) for row in report("faults", bounce)
    ]
    assert faults == [("field", "device_fault", 5, 20, "relax"), ("field", "host_fault", 5, 5, None)]
    shown = cuflow("report", bounce, "--section", "unified").stdout
    assert "In all: 7.00 MiB HtoD in 11 transfers; 5.00 MiB DtoH in 5 transfers." in shown
    assert "device fault" in shown
    summary = check(bounce)
    assert [summary[key] for key in ("unified_events", "memory_events", "copies", "unknown")] == [26, 4, 0, 0]


def test_a_reused_address_belongs_to_whoever_held_it_then(moved):
    program = Program()
    program.allocate(0, 0, MIB, "first")
    program.to_device(100, 0, MIB)
    program.free(200, 0)
    program.to_host(300, 0, 4 * KIB)
    program.allocate(400, 0, 512 * KIB, "second")
    program.to_device(500, 0, 8 * KIB)
    program.free(600, 0)
    program.to_host(200 * MS, 0, 16 * KIB)
    assert moved(program) == {"first": MIB + 4 * KIB, "second": 8 * KIB, UNKNOWN: 16 * KIB}
    assert moved(program, "--from", "450ns", "--to", "550ns") == {"second": 8 * KIB}


def test_a_migration_is_split_so_that_totals_stay_exact(tmp_path):
    program = Program()
    program.allocate(0, 0, 64 * KIB, "left")
    program.allocate(10, 64 * KIB, 100 * KIB + 1, "right")
    program.to_device(100, 32 * KIB, 192 * KIB)
    rows = report("unified", write(tmp_path / "run.cuflow", program))
    assert [(row["allocation"], row["transfers"], row["shared_transfers"], row["bytes"]) for row in rows] == [
        ("right", 1, 0, 104 * KIB),
        (UNKNOWN, 0, 1, 56 * KIB),
        ("left", 0, 1, 32 * KIB),
    ]
    assert not any(row["ambiguous_bytes"] for row in rows)


def test_arrays_that_share_a_page_are_ambiguous(tmp_path):
    program = Program()
    program.allocate(0, 0, 400, "a")
    program.allocate(10, 512, 400, "b")
    program.allocate(20, 8 * KIB + 512, 400, "alone")
    program.to_device(100, 0, 4 * KIB)
    program.to_device(200, 8 * KIB, 4 * KIB)
    file = write(tmp_path / "run.cuflow", program)
    rows = {row["allocation"]: (row["bytes"], row["ambiguous_bytes"]) for row in report("unified", file)}
    assert rows == {"a": (512, 512), "b": (3584, 3584), "alone": (4096, 0)}
    assert "--page-align" in cuflow("report", file).stdout
    assert "--page-align" in convert(tmp_path, ".json", file).args("Migration HtoD (b)")["ambiguous"]


def test_parts_and_later_names_hold_from_when_they_are_given(moved):
    program = Program()
    program.allocate(0, 0, MIB)
    program.to_device(50, 0, 4 * KIB)
    program.name(60, 12, "arena")
    program.name(100, 64 * KIB, "u", 128 * KIB)
    program.to_device(200, 0, MIB)
    program.name(300, 128 * KIB, "v", 32 * KIB)
    program.to_host(400, 64 * KIB, 128 * KIB)
    program.name(500, 0, "scratch")
    program.to_device(600, 64 * KIB, 8 * KIB)
    program.free(700, 0)
    program.allocate(800, 0, MIB, "next")
    program.to_device(900, 64 * KIB, 4 * KIB)
    assert moved(program) == {"arena": 900 * KIB, "u": 224 * KIB, "v": 32 * KIB, "scratch": 8 * KIB, "next": 4 * KIB}


def test_padding_takes_the_name_of_its_array(moved):
    program = Program()
    program.allocate(0, 0, 8 * KIB)
    program.name(10, 0, "padded", 5000)
    program.to_device(100, 0, 8 * KIB)
    assert moved(program) == {"padded": 8 * KIB}


def test_unnamed_arrays_go_by_phase_and_call_site(moved):
    program = Program()
    program.module(0x1000, 0x2000, "/nowhere/app", bias=0x1000)
    program.range(0, 1000, "setup")
    for call, address in enumerate([0, MIB], 1):
        program.allocate(call, address, MIB, call=call, stack=[0x1011])
    program.call(19, 21, 3, "cudaMallocManaged")
    program.allocate(20, 2 * MIB, MIB, call=3)
    program.to_device(2000, 0, 3 * MIB)
    for call in range(10, 15):
        program.range(call * 1000, call * 1000 + 500, f"step {call}")
        program.allocate(call * 1000 + 1, call * MIB, MIB, call=call, stack=[0x1021])
        program.to_device(call * 1000 + 10, call * MIB, MIB)
        program.free(call * 1000 + 100, call * MIB)
    once = dict.fromkeys(["app+0x10 in setup", "app+0x10 in setup #2", "0x7f0000200000 in setup"], MIB)
    assert moved(program) == once | {"app+0x20 in step": 5 * MIB}
    assert moved(program, "--from", "1500ns", "--to", "3us", "--exclude", "nvtx") == once


@pytest.mark.parametrize("seed", range(3))
def test_shuffled_rows_give_what_a_walk_page_by_page_gives(moved, seed):
    rng, program, live, expected = random.Random(seed), Program(), {}, Counter()
    for time in range(0, 1500 * 10**9, 10**9):
        slot = rng.randrange(8)
        if rng.random() < 0.6:
            first, count = rng.randrange(128), rng.randrange(1, 40)
            program.to_device(time, first * 4 * KIB, count * 4 * KIB)
            for page in range(first, first + count):
                expected[live.get(page // 16, UNKNOWN)] += 4 * KIB
        elif live.pop(slot, None):
            program.free(time, slot * 64 * KIB)
        else:
            live[slot] = f"array at {time}"
            program.allocate(time, slot * 64 * KIB, 64 * KIB, live[slot])
    for rows in program.rows.values():
        rng.shuffle(rows)
    assert moved(program, chunk_rows=50) == expected


def test_an_array_that_goes_back_and_forth_is_a_finding(bounce):
    [finding] = [row for row in report("findings", bounce) if row["rule"] == "ping_pong"]
    assert (finding["title"], finding["wasted_ns"]) == ("Unified memory goes back and forth: field", 4 * 150_000)
    assert "5 round trips" in finding["evidence"] and "relax" in finding["evidence"]


def test_an_array_that_streams_through_once_is_no_finding(tmp_path):
    program = Program()
    program.allocate(0, 0, 10 * MIB, "stream")
    for part in range(10):
        program.kernel(part * MS + 10, part * MS + 500_000)
        program.to_device(part * MS + 100, part * MIB, MIB, length=400_000)
        program.to_host(part * MS + 600_000, part * MIB, MIB, length=300_000)
    assert "ping_pong" not in [row["rule"] for row in report("findings", write(tmp_path / "run.cuflow", program))]


@both_formats
def test_exports_show_them_beside_their_kernel(tmp_path, bounce, suffix):
    export = convert(tmp_path, suffix, bounce)
    names = Counter(name for name, *_ in export.of("unified_memory"))
    assert names == {
        "Migration HtoD (field)": 10,
        "Migration HtoD (table)": 1,
        "Migration DtoH (field)": 5,
        "GPU page faults (field)": 5,
        "CPU page fault (field)": 5,
    }
    args = export.args("Migration HtoD (field)")
    wanted = [args[key] for key in ("allocation", "bytes", "cause", "kernel", "kernel correlation", "address")]
    assert wanted == ["field", 64 * KIB, "page fault", "relax", 1, "0x7f0000000000"]
    assert "kernel" not in export.args("Migration DtoH (field)")
    assert [export.counter(f"{way} migrated")[-1][1] for way in ("HtoD", "DtoH")] == [7 * MIB, 5 * MIB]
    assert export.counter("Managed memory") == [(0, MIB), (10, 3 * MIB)]
    assert len(export.links()) == 5


def test_selections_and_pieces_hold_each_event_once(tmp_path, bounce):
    assert check(bounce, "--range", "step:2")["unified_events"] == 5
    assert check(bounce, "--exclude", "unified_memory,cuda_memory")["unified_events"] == 0
    assert (
        convert(tmp_path, ".json", bounce, "--exclude", "kernel").args("GPU page faults (field)")["kernel"] == "relax"
    )
    cuflow("convert", bounce, "--split", "1020us", "-o", tmp_path / "part.json")
    assert sum(part.read_text().count('"unified_memory"') for part in tmp_path.glob("part-*")) == 26


def test_tables_hold_them(tmp_path, bounce):
    cuflow("convert", bounce, "-o", tmp_path / "run.parquet")
    tables = Tables(tmp_path / "run.parquet")
    moved = "select allocation, direction, kernel, sum(bytes) from paging where bytes > 0 group by all order by all"
    assert tables(moved) == [
        ("field", "DtoH", None, 5 * MIB),
        ("field", "HtoD", "relax", 5 * MIB),
        ("table", "HtoD", "relax", 2 * MIB),
    ]
    made = tables("select allocation, memory, bytes from allocations where name = 'Allocate' order by start_ns")
    assert made == [("field", "Managed", MIB), ("table", "Managed", 2 * MIB)]


def test_a_trace_without_them_does_not_mention_them(tmp_path):
    program = Program()
    program.launch(0, 1, 10, 20)
    file, page = write(tmp_path / "run.cuflow", program), tmp_path / "report.html"
    shown = cuflow("report", file, "--format", "table", "-o", page).stdout + page.read_text()
    assert "unified" not in shown and "never freed" not in shown and "page fault" not in shown
    assert "--unified" in cuflow("report", file, "--section", "unified").stdout


def test_nsight_systems_gets_the_same():
    file = corpus() / "nsys/h200-graph-unified.sqlite"
    rows = report("unified", file)
    assert [(row["direction"], row["transfers"], row["bytes"]) for row in rows] == [
        ("htod", 84, 4 * MIB),
        ("dtoh", 24, 4 * MIB),
    ]
    assert all(row["allocation"].startswith("0x7f822a000000") for row in rows)
    assert sorted(row["faults"] for row in report("faults", file)) == [12, 12, 27]
    assert {row["memory"]: row["unfreed_bytes"] for row in report("memory", file)} == {
        "device": MIB,
        "pinned": MIB,
        "managed": 4 * MIB,
    }


def test_a_real_recording():
    recording = ROOT / "tests/fixtures/unified.cuflow"
    known.assert_bounce(recording)
    assert {row["allocation"]: row["bytes_at_peak"] for row in report("memory", recording)} == {
        "resident": 4 * MIB,
        "bounced": 2 * MIB,
    }

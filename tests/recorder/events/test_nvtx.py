"""The real recorder, driven by a real NVTX client. No GPU is involved."""

import time

from recorded import record
from support import cuflow, query


def test_every_kind_of_nvtx_call(run, client):
    recording = record(run, client, "every-call")
    assert recording.done.stdout == "0 1 1 0 -1 "
    events = {event["name"]: event for event in recording.slices("nvtx")}
    assert {name: (event["ph"], event["args"]) for name, event in events.items() if name != "crossing"} == {
        "outer": ("X", {}),
        "inner é\U0001f600": ("X", {}),
        "registered": ("X", {"domain": "library", "category": "io"}),
        "unsigned": ("i", {"payload": 1 << 40}),
        "signed": ("i", {"payload": -7}),
        "float": ("i", {"payload": 0.25}),
        "": ("i", {}),
        "left by its thread": ("X", {"unfinished": True}),
        "never ended": ("X", {"unfinished": True}),
        "never popped": ("X", {"unfinished": True}),
    }
    assert events["crossing"]["args"] == {"ended on thread": events["left by its thread"]["tid"]}

    # The domains have a stack each, so these two overlap without nesting.
    outer, registered = events["outer"], events["registered"]
    assert outer["ts"] < registered["ts"] < outer["ts"] + outer["dur"] <= registered["ts"] + registered["dur"]
    assert outer["dur"] >= 20_000
    assert {"the main thread", "helper"} <= set(recording.track_names())

    cuflow("convert", run, "-o", trace := run.with_suffix(".pftrace"))
    assert query(trace, "select count(*) as n from slice where category = 'nvtx'") == [[{"n": 12}]]


def test_the_trace_starts_at_the_wall_clock_time_of_the_run(run, client):
    before = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime())
    start = record(run, client, "burst", 1).check()["start"]
    assert before <= start[:19] <= time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime())


def test_any_bytes_are_a_name(run, client):
    names = [event["name"] for event in record(run, client, "hostile-names").slices("nvtx")]
    assert names == ['a"b\\c\nd', "\x01\ufffd", "</script>", "=cmd()", "x" * 65535 + "!"]


def test_a_million_different_names_are_kept_in_bounded_memory(run, client):
    recording = record(run, client, "different", 1_000_000)
    assert recording.counts("ranges", "dropped") == (1_000_000, 0)
    assert int(recording.done.stdout) < 64 << 10


def test_threads_that_come_and_go_give_their_blocks_back(run, client):
    assert record(run, client, "threads").counts("ranges", "dropped") == (40_000, 0)


def test_what_does_not_fit_is_counted_and_spoils_no_other_range(run, client):
    recording = record(run, client, "nested-burst", 100_000, CUFLOW_MEMORY_KIB=64)
    kept, dropped, still_open = recording.counts("ranges", "dropped", "open", status=1)
    assert dropped > 0
    assert kept - still_open + dropped == 300_000
    assert "dropped" in recording.done.stderr
    ends = 0
    for event in recording.slices("nvtx"):
        if event["name"] == "outer":
            assert event["ts"] >= ends - 0.002
            ends = event["ts"] + event["dur"]


def test_static_destructors_are_recorded(run, client):
    assert record(run, client, "destructor").names("nvtx") == {"tick": 1, "in a destructor": 1}


def test_a_library_may_record_as_it_loads_and_unloads(run, client, library):
    assert record(run, client, "load-library", library, timeout=20).names("nvtx") == {"tick": 1, "destructor": 1}


def test_a_thread_that_is_being_cancelled_may_record(run, client):
    assert record(run, client, "cancelled").counts("ranges") == (1,)


def test_the_last_name_counts(run, client):
    assert record(run, client, "renamed").track_names() == ["first"]


def test_errno_is_left_alone(run, client):
    assert record(run, client, "errno").done.stdout == "1\n"

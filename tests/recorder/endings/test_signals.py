"""A signal handler may record, whatever it has interrupted."""

import pytest
from recorded import record


@pytest.fixture(scope="module")
def handlers(build_client):
    return build_client("signal_client")


def every_call(times):
    return dict.fromkeys(["handler", "registered", "started", "payload"], times)


def handled(recording):
    count = int(recording.done.stdout.split()[-1])
    assert count > 0
    return count


def test_during_the_first_phase(run, handlers):
    recording = record(run, handlers, "first-phase", timeout=20)
    assert recording.names("nvtx") == {"main": 1, "handler": handled(recording)}
    assert recording.counts("dropped") == (0,)


def test_during_the_first_range(run, handlers):
    recording = record(run, handlers, "first-range", timeout=20)
    assert recording.names("nvtx") == {"main": 1} | every_call(handled(recording))


def test_a_handler_may_make_the_first_call(run, handlers):
    assert record(run, handlers, "first-in-handler", timeout=20).names("nvtx") == {"handler": 1}


def test_a_first_call_inside_malloc_is_counted_as_dropped(run, handlers):
    recording = record(run, handlers, "first-in-malloc", timeout=20)
    assert (recording.names("nvtx"), recording.counts("dropped", status=1)) == ({"main": 1}, (1,))


def test_no_call_allocates_even_on_a_new_thread(run, handlers):
    recording = record(run, handlers, "in-malloc", timeout=20)
    assert recording.names("nvtx") == {"main": 1} | every_call(500)
    registered = [event["args"] for event in recording.slices("nvtx") if event["name"] == "registered"]
    assert (len({args["domain"] for args in registered}), {args["category"] for args in registered}) == (
        78,
        {"category"},
    )


def test_during_another_event(run, handlers):
    recording = record(run, handlers, "in-events", timeout=60)
    rounds = int(recording.done.stdout.split()[0])
    assert recording.counts("dropped", "open") == (0, 0)
    assert recording.names("nvtx") == {"outer": 1, "main": rounds} | every_call(handled(recording))


@pytest.mark.parametrize("ending", ["exit", "jump", "jump-in-thread"])
def test_the_events_of_a_handler_that_never_returns_are_kept(run, handlers, ending):
    recording = record(run, handlers, f"then-{ending}", timeout=20)
    assert (recording.names("nvtx"), recording.counts("dropped")) == ({"outer": 1, "handler": 1}, (0,))


@pytest.mark.parametrize(("ending", "status"), [("_exit", 0), ("kill", -9), ("exit-elsewhere", 0)])
def test_the_events_of_a_handler_that_is_cut_short_are_counted(run, handlers, ending, status):
    recording = record(run, handlers, f"then-{ending}", status=status, timeout=20)
    assert (recording.names("nvtx"), recording.counts("dropped", status=1)) == ({"outer": 1}, (1,))


def test_during_a_fork(run, handlers):
    assert record(run, handlers, "in-fork", timeout=20).names("nvtx") == {"main": 1} | every_call(6)


def test_a_handler_inside_malloc_stops_and_starts_the_recording(run, handlers):
    assert record(run, handlers, "switch", timeout=20).names("nvtx") == {"on": 1, "on again": 1}


def test_a_checkpoint_is_refused(run, handlers):
    done = record(run, handlers, "checkpoint", timeout=20).done
    assert (done.stdout, "a signal handler must not" in done.stderr) == ("1\n", True)

"""`whatif` and the critical path. Each prediction is held against a run of the changed program."""

import itertools
import json
import random

import pytest
from simulated import MS, US, Cuda
from support import ROOT, corpus, cuflow, query, report
from synthetic import GAP, SPAN, Process, write


@pytest.fixture
def save(tmp_path):
    return lambda *runs, name="run": write(tmp_path / f"{name}.cuflow", *(getattr(it, "trace", it) for it in runs))


def whatif(path, options=""):
    return json.loads(cuflow("whatif", path, *options.split(), "--format", "json").stdout)


def gpu_bound(cuda, after):
    cuda.launch("solve", 2 * MS / (1 + after))
    cuda.launch("finish", MS)
    cuda.sync(7)


def launch_bound(cuda, after):
    for _ in range(50):
        cuda.work(20 * US)
        cuda.launch("solve", 10 * US / (1 + after))
    cuda.sync()


def branches(solve, side):
    def step(cuda, after):
        cuda.launch("prepare", 200 * US)
        cuda.order(7, 20)
        cuda.launch("side", side[after] * US, 20)
        cuda.launch("solve", solve[after] * US)
        cuda.order(20, 7)
        cuda.launch("finish", 200 * US)
        cuda.sync(7)

    return step


def graph_branches(cuda, after):
    solve = ("solve", 300 * US if after else 1200 * US, 0, [0])
    cuda.replay([("prepare", 100 * US, 0, []), solve, ("side", 700 * US, 1, [0]), ("finish", 100 * US, 0, [1, 2])])
    cuda.sync(7)


def synced(cuda, after):
    cuda.work(700 * US)
    cuda.launch("solve", 1600 * US)
    after or cuda.sync(7)


def assembling(cuda, after):
    with cuda.phase("assemble"):
        cuda.work(600 * US if after else 2400 * US)
    cuda.launch("solve", 1300 * US)


def whole_phase(cuda, after):
    with cuda.phase("forward"), cuda.phase("layer"):
        cuda.work(2 * MS / (1 + after))
        cuda.launch("solve", 2 * MS / (1 + after))
    cuda.launch("solve", MS)
    cuda.sync()


def full_queue(cuda, after):
    cuda.launch("prepare", 50 * US)
    for _ in range(400):
        cuda.launch("solve", 40 * US / (1 + 3 * after))


def backward_thread(cuda, after):
    cuda.launch("forward", 2 * MS / (1 + after))
    cuda.thread = 101
    for _ in range(10):
        cuda.work(100 * US)
        cuda.launch("backward", 50 * US)
    cuda.sync(7)
    cuda.thread = None
    cuda.work(300 * US)


def uploading(cuda, after):
    cuda.upload(MS, 20 if after else 7, is_pinned=after)
    after or cuda.sync(7)
    cuda.launch("solve", 3 * MS)
    cuda.sync(7)


def uploading_and_preparing(cuda, after):
    cuda.upload(400 * US, 20 if after else 7, is_pinned=after)
    after or cuda.sync(7)
    cuda.work(1100 * US), cuda.launch("solve", 3 * MS)


def capturing(cuda, after):
    if after:
        cuda.replay([("solve", 10 * US, 0, [at - 1] if at else []) for at in range(50)])
        cuda.work(20 * US)
        cuda.sync()
    else:
        launch_bound(cuda, False)


def default_stream(cuda, after):
    for stream in {20, 21} - cuda.blocking:
        cuda.create_blocking(stream)
    cuda.launch("solve", 250 * US if after else MS, 20)
    cuda.launch("side", 600 * US, 21)
    cuda.launch("finish", 300 * US)
    cuda.sync(7)


def host_function(cuda, after):
    cuda.launch("solve", MS / (1 + after))
    cuda.host_function(500 * US)
    cuda.launch("finish", 300 * US)
    cuda.sync(7)


def woken_by_a_host_function(cuda, after):
    cuda.work(300 * US)
    cuda.launch("solve", 4 * MS / (1 + after))
    cuda.host_function(0)
    cuda.now = cuda.free[7]


def polling_a_flag(cuda, after):
    """The kernel sets it just before it ends."""
    cuda.launch("solve", 8 * MS / (1 + after))
    cuda.now = cuda.free[7] - 30 * US
    cuda.launch("finish", MS)


def polling_an_event(cuda, after):
    cuda.launch("solve", 8 * MS / (1 + after)), cuda.record(1), cuda.call("cudaEventQuery"), cuda.work(5 * MS)
    while cuda.call("cudaEventQuery") or cuda.now < cuda.free[7]:
        cuda.work(50 * US)


def polling_after_a_phase(cuda, after):
    cuda.launch("solve", 8 * MS / (1 + after)), host_phase(cuda, "load", 6 * MS)
    cuda.now = max(cuda.now, cuda.free[7])


def balanced(cuda, after):
    cuda.launch("solve", 4 * MS / (1 + after)), cuda.work(4 * MS), cuda.sync(7)


def loading(each, solve):
    return lambda cuda, after: (cuda.batch(each[after] * MS), cuda.launch("solve", solve[after] * MS), cuda.sync(7))


def unpacking(cuda, after):
    cuda.batch(MS, taking=1300 * US), cuda.launch("solve", (50 if after else 100) * MS), cuda.sync(7)


def uploading_for_small_kernels(cuda, after):
    for first, then in [(20, 7), (7, 20)] * after:
        cuda.work(2 * 12 * US), cuda.order(first, then)
    for _ in range(3):
        cuda.upload(50 * US, 20 if after else 7)
    after or cuda.sync(7)
    for _ in range(30):
        cuda.work(12 * US), cuda.launch("solve", US)


def uploading_behind_a_long_queue(cuda, after):
    for _ in range(600):
        cuda.launch("solve", 50 * US)
    cuda.upload(100 * US, 20 if after else 7, is_pinned=after)
    cuda.work(20 * MS)


def freeing(cuda, after):
    cuda.launch("solve", MS)
    with cuda.phase("clean"):
        cuda.call("cudaFree", cuda.free[7] + (2 * MS if after else 8 * MS))


HALF = "--scale kernel:solve=0.5"
# These need no record of what waits for what.
PAIRS = {
    "GPU-bound": (gpu_bound, HALF),
    "a launch-bound kernel gains nothing": (launch_bound, HALF),
    "the short branch gains nothing": (branches([1500] * 2, [900, 450]), "--scale kernel:side=0.5"),
    "the long branch yields to the other": (branches([1500, 375], [900] * 2), "--scale kernel:solve=0.25"),
    "the side branch grows": (branches([1500] * 2, [900, 2700]), "--scale kernel:side=3"),
    "branches of a graph": (graph_branches, "--scale kernel:solve=0.25"),
    "a sync": (synced, "--fix sync"),
    "host code yields to the GPU": (assembling, "--scale host:assemble=0.25"),
    "a phase": (whole_phase, "--scale phase:forward=0.5"),
    "a full queue": (full_queue, "--scale kernel:solve=0.25"),
    "a backward thread": (backward_thread, "--scale kernel:forward=0.5"),
    "a pageable copy": (uploading, "--fix copies"),
    "host code that a copy held back": (uploading_and_preparing, "--fix copies"),
    "overlapped copies cost the host their waits": (uploading_for_small_kernels, "--fix copies"),
    "a copy waits for its stream, not for room": (uploading_behind_a_long_queue, "--fix copies"),
    "a free's own time": (freeing, "--scale host:clean=0.25"),
    "a host function": (host_function, HALF),
    "a host that sleeps until its host function": (woken_by_a_host_function, HALF),
    "a host that polls a flag": (polling_a_flag, HALF),
    "a host that works, and then polls an event": (polling_an_event, HALF),
    "a host that polls after a phase": (polling_after_a_phase, HALF),
    "host code that ends with a kernel, before a sync": (balanced, HALF),
    "a faster loader": (loading([12, 6], [4, 4]), "--scale loader=0.5"),
    "a batch that is slow to take over was ready": (unpacking, HALF),
    "a loader that stays the limit": (loading([9, 9], [4, 2]), HALF),
}


def assert_predicts(save, step, options, records_order=True, steps=40, within=0.02):
    before, after = (Cuda(records_order).loop(lambda cuda, it=it: step(cuda, it), steps) for it in (False, True))
    said, truth = whatif(save(before), options), whatif(save(after, name="after"))["measured_ns"]
    assert said["replayed_ns"] == pytest.approx(said["measured_ns"], rel=0.001)
    assert said["predicted_ns"] == pytest.approx(truth, rel=within)
    assert said["least_ns"] <= said["predicted_ns"] == sum(row["path_ns"] for row in said["path"]) <= said["most_ns"]
    return said


@pytest.mark.parametrize("records_order", [True, False], ids=["recorded", "inferred"])
@pytest.mark.parametrize(("step", "options"), PAIRS.values(), ids=PAIRS)
def test_a_prediction_is_what_the_changed_program_takes(save, step, options, records_order):
    assert_predicts(save, step, options, records_order)


@pytest.mark.parametrize(("step", "options"), PAIRS.values(), ids=PAIRS)
def test_one_step_is_predicted_as_a_part_of_its_loop(save, step, options):
    assert assert_predicts(save, step, f"{options} --step 20")["dropped_waits"] == 0


def test_slower_kernels_that_hide_a_selected_steps_stall_are_said_to_move_its_time(save):
    cuda = Cuda()
    for number in range(40):
        with cuda.phase(f"step {number}"):
            cuda.work((20 if number == 20 else 3) * MS), cuda.launch("solve", 2 * MS)
    said = whatif(save(cuda), "--scale kernel:solve=4 --step 20")
    assert 8 * MS <= said["predicted_ns"] < said["most_ns"] == said["measured_ns"]
    assert "moves time between these steps and those before them" in said["summary"][2]


def test_one_step_has_the_range_of_its_loop(save):
    def step(cuda):
        cuda.launch("solve", 2 * MS), cuda.order(7, 20), cuda.launch("side", MS, 20), cuda.sync()

    path = save(Cuda().loop(step))
    for selection in "", " --step 20":
        said = whatif(path, f"--fix sync{selection}")
        assert [said["least_ns"], said["most_ns"]] == pytest.approx([2 * MS, 3 * MS], rel=0.03)


def test_kernels_that_go_on_overlapping_gain_no_more_than_their_factor(save):
    def step(cuda):
        cuda.launch("solve", 4 * MS), cuda.launch("solve", 4 * MS, 20), cuda.sync()

    said = whatif(save(Cuda().loop(step)), HALF)
    assert said["least_ns"] == pytest.approx(said["predicted_ns"], rel=0.01)
    assert not any("It may be" in line for line in said["summary"])


def test_a_guessed_wait_may_be_host_code(save):
    said = whatif(save(Cuda().loop(lambda cuda: polling_a_flag(cuda, False))), HALF)
    assert said["inferred_waits"] == 40
    assert said["most_ns"] == pytest.approx(said["measured_ns"], rel=0.01)


def test_the_range_holds_a_change_to_code_that_was_taken_for_a_wait(save):
    run = Cuda().loop(lambda cuda: (cuda.launch("solve", 4 * MS), host_phase(cuda, "load", 4 * MS + 20 * US)))
    assert whatif(save(run), "--scale host:load=2")["most_ns"] == pytest.approx(8 * MS, rel=0.02)


def test_host_code_that_only_sometimes_ends_with_a_kernel_is_no_wait(save):
    lengths = itertools.cycle([4 * MS, 5 * MS, 4 * MS, 6 * MS])
    said = whatif(save(Cuda().loop(lambda cuda: (cuda.launch("solve", 4 * MS), cuda.work(next(lengths))))), HALF)
    assert said["inferred_waits"] == 0
    assert said["predicted_ns"] == pytest.approx(said["measured_ns"], rel=0.001)


def test_a_sync_waits_for_work_that_was_launched_before_the_trace_began(save):
    app = Process()
    for number in range(10):
        app.kernel(number * MS, (number + 1) * MS, number + 1, "earlier")
    app.range(100 * US, 12 * MS, "ProfilerStep#1")
    app.call(200 * US, 10 * MS + 5 * US, 11, "cudaDeviceSynchronize")
    app.launch(10 * MS + 10 * US, 12, 10 * MS + 20 * US, 11 * MS, "own")
    first = report("path", save(app))[0]
    assert (first["name"], first["path_ns"]) == ("earlier", pytest.approx(9.9 * MS, rel=0.02))


def test_with_no_sync_the_host_goes_on_beside_work_from_before_the_trace(save):
    app = Process()
    for number in range(10):
        app.kernel(number * MS, (number + 1) * MS, number + 1, "earlier")
    app.range(0, 20 * MS, "ProfilerStep#1")
    app.call(200 * US, 10 * MS + 5 * US, 11, "cudaDeviceSynchronize")
    for number in range(10):
        app.launch(
            (10 + number) * MS + 10 * US, 12 + number, (10 + number) * MS + 20 * US, (10 + number) * MS + 30 * US
        )
    assert whatif(save(app), "--fix sync")["predicted_ns"] == pytest.approx(10 * MS, rel=0.03)


def test_a_sync_that_would_only_move_to_a_large_copy_is_said_to(save):
    def step(cuda):
        cuda.launch("solve", 3 * MS), cuda.sync(7), cuda.upload(MS, is_pinned=False), cuda.work(2 * MS)

    path = save(Cuda().loop(step))
    alone, both = (whatif(path, f"--fix sync {more}") for more in ("", "--fix copies"))
    assert alone["gain_ns"] < 20 * US and both["gain_ns"] > 2 * MS
    assert ["With --fix copies too" in it["summary"][-1] for it in (alone, both)] == [True, False]
    path = save(Cuda().loop(lambda cuda: (cuda.upload(10 * US, is_pinned=False), gpu_bound(cuda, False))), name="brief")
    assert "copies" not in str(whatif(path, "--fix sync")["summary"])


def test_the_range_reaches_a_loaders_pace_once_its_stock_is_used_up(save):
    cuda = Cuda()
    with cuda.phase("step 0"):
        cuda.batch(10 * MS), cuda.launch("solve", 2 * MS), cuda.work(100 * MS)
    cuda.loop(lambda cuda: (cuda.batch(10 * MS, ahead=8), cuda.launch("solve", 2 * MS), cuda.sync(7)), 30)
    said = whatif(save(cuda), "--scale loader=0.5")
    assert said["predicted_ns"] < 4.5 * MS and said["most_ns"] == pytest.approx(5 * MS, rel=0.05)
    assert "in stock" in said["summary"][-1]


def test_a_loader_that_slows_down_had_no_stock(save):
    numbers = itertools.count()

    def step(cuda, after):
        cuda.now = max(cuda.now, 10 * MS)
        cuda.batch((2 if next(numbers) % 60 < 28 else 30) * MS)
        cuda.launch("solve", 10 * MS / (1 + after)), cuda.sync(7)

    assert "stock" not in str(assert_predicts(save, step, HALF, steps=60)["summary"])


def test_no_change_makes_a_step_shorter_than_the_work_on_its_stream(save):
    cuda = Cuda()
    with cuda.phase("ProfilerStep#1"):
        for _ in range(100):
            cuda.work(MS), cuda.launch("solve", 500 * US), cuda.launch("side", US, 20), cuda.launch("side", US, 20)
        cuda.launch("finish", 8 * MS)
    assert whatif(save(cuda), "--scale host:.=0")["predicted_ns"] == pytest.approx(58 * MS, rel=0.01)


def test_a_sync_on_the_thread_of_a_backward_pass_has_a_gain(save):
    def step(cuda):
        cuda.launch("forward", 100 * US), cuda.launch("loss", US)
        with cuda.phase("backward"):
            cuda.thread = 101
            cuda.work(700 * US), cuda.launch("solve", 1600 * US), cuda.sync(7)
            cuda.thread = None

    path = save(Cuda().loop(step))
    [finding] = (it for it in report("findings", path) if it["rule"] == "sync_in_loop")
    assert finding["gain_ns"] == whatif(path, "--fix sync")["gain_ns"] > 500 * US


def test_a_graph_in_place_of_launches(save):
    # The simulated graph has longer gaps than a real one.
    assert_predicts(save, capturing, "--fix graph", within=0.08)


def test_with_no_sync_the_queue_hides_only_as_much_of_a_stall_as_it_holds(save):
    numbers = itertools.count()

    def step(cuda, after):
        for _ in range(100):
            cuda.launch("solve", 100 * US)
        after or cuda.sync()
        if next(numbers) % 100 == 50:
            cuda.work(400 * MS)

    assert_predicts(save, step, "--fix sync", steps=300)


@pytest.mark.parametrize("stream", [7, 20])
@pytest.mark.parametrize("place", ["set-up", "warm-up", "a break"])
@pytest.mark.parametrize("host", [700 * US, 3 * MS], ids=["GPU-bound", "host-bound"])
def test_what_a_change_leaves_queued_before_the_steps_does_not_alter_them(save, stream, place, host):
    cuda = Cuda()

    def other_work():
        for _ in range(200):
            cuda.launch("fill", MS, stream), cuda.sync(stream)
        cuda.order(stream, 7)

    for number in range(40):
        if (place, number) in [("set-up", 0), ("a break", 20)]:
            other_work()
        with cuda.phase(f"step {number}"):
            if (place, number) == ("warm-up", 0):
                other_work()
            cuda.launch("prepare", US), cuda.work(host), cuda.launch("solve", 1600 * US), cuda.sync(7)
    said = whatif(save(cuda), "--fix sync")
    assert said["predicted_ns"] == pytest.approx(max(host, 1600 * US), rel=0.04)


def between_steps(before, steps=40):
    return Cuda().loop(lambda cuda: (cuda.launch("solve", 6 * MS), cuda.sync(7)), steps, before)


def host_phase(cuda, name, length):
    with cuda.phase(name):
        cuda.work(length)


def test_the_verdict_counts_the_time_between_steps(save):
    path = save(between_steps(lambda cuda, _: host_phase(cuda, "load", 3 * MS), steps=200))
    said = whatif(path, "--scale host:load=0")
    assert (said["predicted_ns"], said["gain_ns"]) == (said["untraced_ns"], pytest.approx(3 * MS, rel=0.01))
    assert said["summary"][-1].startswith("With the time between") and "1.50 times as fast" in said["summary"][-1]
    said = whatif(save(between_steps(lambda cuda, _: cuda.batch(8 * MS), steps=200), name="loader"), HALF)
    assert said["predicted_ns"] == pytest.approx(3 * MS, rel=0.01) and said["gain_ns"] < 40 * US


def test_a_change_to_a_break_alone_is_an_error(save):
    path = save(between_steps(lambda cuda, number: number == 20 and host_phase(cuda, "save", 200 * MS)))
    assert "leave out set-up, warm-up and breaks" in cuflow("whatif", path, "--scale=host:save=0", status=2).stderr


def test_a_loader_that_keeps_up_may_be_the_next_limit(save):
    path = save(Cuda().loop(lambda cuda: loading([5], [6])(cuda, False)))
    said = whatif(path, HALF)
    assert [said["predicted_ns"], said["most_ns"]] == pytest.approx([3 * MS, 6 * MS], rel=0.02)
    assert whatif(path, f"{HALF} --scale loader=0.75")["most_ns"] == pytest.approx(4.5 * MS, rel=0.03)


@pytest.mark.parametrize(("name", "kept"), [("load", 900 * US), ("prepare", 0)])
def test_a_graph_leaves_loading_and_may_leave_other_long_code(save, name, kept):
    def step(cuda):
        cuda.launch("first", US), host_phase(cuda, name, 900 * US), launch_bound(cuda, False)

    path = save(Cuda().loop(step))
    said = whatif(path, "--fix graph")
    assert [said["predicted_ns"], said["most_ns"]] == pytest.approx([kept + 520 * US, 1420 * US], abs=30 * US)


def test_a_removed_synchronise_takes_no_time(save):
    def step(cuda, after):
        for _ in range(20):
            cuda.work(6 * US), cuda.launch("solve", 2 * US), after or cuda.sync(7)

    assert_predicts(save, step, "--fix sync")


def test_a_wait_for_work_that_is_not_in_the_trace_is_not_removed(save):
    def step(cuda):
        cuda.launch("solve", 100 * US), cuda.sync(7)
        cuda.work(10 * US), cuda.call("cudaDeviceSynchronize", cuda.now + 3 * MS)

    assert whatif(save(Cuda().loop(step)), "--fix sync")["predicted_ns"] == pytest.approx(3 * MS, rel=0.02)


def test_the_default_stream_waits_for_blocking_ones(save):
    assert assert_predicts(save, default_stream, "--scale kernel:solve=0.25")["inferred_waits"] == 0


@pytest.mark.parametrize("records_order", [True, False], ids=["recorded", "inferred"])
@pytest.mark.parametrize("blocking", [{20, 21}, {20}], ids=["both", "one"])
def test_streams_that_are_older_than_the_recording_show_whether_they_block(save, records_order, blocking):
    def step(cuda, after):
        cuda.blocking = blocking
        cuda.launch("solve", 250 * US if after else MS, 20), cuda.launch("side", 600 * US, 21)
        cuda.launch("finish", 300 * US)
        if 21 not in blocking:
            cuda.launch("side", 20 * US, 21)
        cuda.sync()

    assert assert_predicts(save, step, "--scale kernel:solve=0.25", records_order)["inferred_waits"] > 0


def test_a_wait_that_no_time_shows_widens_the_range(save):
    def step(cuda, after):
        cuda.launch("side", 600 * US, 21), cuda.launch("solve", 250 * US if after else MS, 20)
        cuda.free[20] = max(cuda.free[20], cuda.free[21])
        cuda.launch("finish", 300 * US, 20), cuda.sync(20)

    before, after = (Cuda(False).loop(lambda cuda, it=it: step(cuda, it)) for it in (False, True))
    said, truth = whatif(save(before), "--scale kernel:solve=0.25"), whatif(save(after))["measured_ns"]
    assert said["predicted_ns"] < truth == pytest.approx(said["most_ns"], rel=0.01) and said["inferred_waits"] > 0


@pytest.mark.parametrize("seed", range(30))
def test_random_programs_with_streams_and_events(save, seed):
    dice = random.Random(seed)
    actions = ["launch"] * 6 + ["work", "record", "wait", "record", "wait", "sync", "event sync"]
    script = [
        (dice.choice(actions), dice.choice([7, 20, 21]), dice.randint(1, 3), dice.randint(20, 400) * US)
        for _ in range(40)
    ]
    script += [("launch", 7, 1, 100 * US)]
    factor = dice.choice([0, 0.3, 2.5])

    def step(cuda, after):
        for action, stream, number, length in script:
            match action:
                case "launch":
                    cuda.launch(f"k{number}", length * (factor if after and number == 1 else 1), stream)
                case "work":
                    cuda.work(length)
                case "record" | "wait":
                    getattr(cuda, action)(number, stream)
                case _:
                    cuda.sync(stream, number if action == "event sync" else None)
        cuda.sync()

    assert_predicts(save, step, f"--scale kernel:k1={factor}", steps=8, within=0.01)


def test_a_trace_of_many_stretches_gives_the_same_on_any_number_of_threads(save):
    truth = whatif(save(Cuda().loop(lambda cuda: full_queue(cuda, True)), name="after"))["measured_ns"]
    cuda = Cuda().loop(lambda cuda: full_queue(cuda, False), 260)
    # A break in the loop, at which a stretch ends.
    cuda.work(1000 * MS)
    path = save(cuda.loop(lambda cuda: full_queue(cuda, False), 260))
    said = whatif(path, "--scale kernel:solve=0.25")
    assert said["replayed_ns"] == pytest.approx(said["measured_ns"], rel=0.001)
    assert said["predicted_ns"] == pytest.approx(truth, rel=0.02)
    assert whatif(path, "--scale kernel:solve=0.25 --threads 1") == said


@pytest.mark.parametrize(
    ("copies", "first_launch", "names", "likely", "most"),
    [
        pytest.param([4000], 8, 40, 600, 2000, id="by the copy's time"),
        pytest.param([3900, 100], 8, 40, 600, 2000, id="of all copies in a row"),
        pytest.param([4000], 40, 1, 90 + 36, 90 + 36, id="only the first time that it runs, with its launch"),
        pytest.param([4000], 40, 20, 900, 20 * 90 + 36, id="more where the first launch is slow"),
        pytest.param([2000], 200, 40, 1000, 2000, id="but by at most half of the copy's time, or at best all"),
        pytest.param([4000], 4, 40, 0, 0, id="and not if the first launch is warm"),
    ],
)
def test_host_code_is_quicker_once_no_copy_comes_before_it(save, copies, first_launch, names, likely, most):
    def step(cuda):
        for length in copies:
            cuda.upload(length * US, is_pinned=False)
        for number in range(40):
            cuda.work(100 * US)
            cuda.launch(f"kernel{number % names}", US, in_call=0 if number else first_launch * US)

    said = whatif(save(Cuda().loop(step)), "--fix copies")
    savings = [(said["most_ns"] - said[key]) / US for key in ("predicted_ns", "least_ns")]
    assert savings == pytest.approx([likely, most], rel=0.02)


def test_cold_code_counts_though_a_call_with_no_work_comes_before_its_launch(save):
    def step(cuda):
        cuda.upload(4000 * US, is_pinned=False)
        for number in range(40):
            cuda.work(100 * US), cuda.record(1)
            cuda.launch("kernel", US, in_call=0 if number else 40 * US)

    said = whatif(save(Cuda().loop(step)), "--fix copies")
    assert said["most_ns"] - said["predicted_ns"] == pytest.approx((90 + 36) * US, rel=0.02)


def test_with_no_steps_it_is_from_the_first_call_to_the_last_end(save):
    app = Process()
    app.launch(0, 1, 10 * US, MS, "one")
    app.launch(20 * US, 2, MS, 3 * MS, "_Z5otherv")
    for pattern in "other", "^_Z5":
        said = whatif(save(app), f"--scale kernel:{pattern}=0.5")
        assert [said[key] for key in ("measured_ns", "replayed_ns", "predicted_ns")] == [3 * MS, 3 * MS, 2 * MS]
    rows = report("path", save(app))
    assert [(row["kind"], row["name"], row["path_ns"]) for row in rows[:2]] == [
        ("kernel", "other", 2 * MS),
        ("kernel", "one", 990 * US),
    ]


def test_the_path_leaves_out_a_branch_that_nothing_waits_for(save):
    path = save(Cuda().loop(lambda cuda: branches([1500] * 2, [900] * 2)(cuda, False)))
    rows = report("path", path)
    assert {row["name"]: row["path_ns"] for row in rows if row["kind"] == "kernel"} == {
        "solve": 1500 * US,
        "prepare": 200 * US,
        "finish": 200 * US,
    }
    assert sum(row["path_ns"] for row in rows) == report("budget", path)[0]["step_ns"]
    assert [row["path_ns"] for row in report("kernels", path) if row["name"] == "side"] == [0]


def ranks(usual, transfer=MS, skew=0, first=None, collective="AllReduce"):
    """Steps that end in a collective and a synchronise."""
    apps, now = [Process(rank=rank, pid=rank + 1, world_size=len(usual)) for rank in range(len(usual))], skew
    for step in range(10):
        compute = first if first and step == 0 else usual
        end = now + 10 * US + max(compute) + transfer
        for app, own in zip(apps, compute, strict=True):
            at, until = (time - skew * (app is apps[0]) for time in (now, end))
            app.range(at, until + 5 * US, "step")
            app.launch(at, 3 * step, at + 10 * US, at + 10 * US + own, f"gemm{own // MS}")
            app.launch(at + 10, 3 * step + 1, at + 10 * US + own, until, f"ncclDevKernel_{collective}")
            app.call(at + 20, until + 5 * US, 3 * step + 2, "cudaDeviceSynchronize")
        now = end + 5 * US
    return apps


@pytest.mark.parametrize("skew", [0, 300 * US])
@pytest.mark.parametrize(
    ("options", "saved"),
    [
        ("--fix straggler", 4),
        ("--scale kernel:gemm6=0.5", 0),
        ("--scale kernel:gemm10=0.5", 4),
        ("--scale network=0", 1),
    ],
)
def test_ranks_wait_for_the_last_of_them(save, options, saved, skew):
    path = save(*ranks([6 * MS, 10 * MS, 6 * MS], skew=skew))
    said = whatif(path, options)
    assert said["measured_ns"] - said["predicted_ns"] == pytest.approx(saved * MS, abs=20 * US)
    assert [(row["name"], row["path_ns"]) for row in report("path", path)[:2]] == [
        ("gemm10", 10 * MS),
        ("ncclDevKernel_AllReduce", MS),
    ]


def test_a_rank_that_is_late_in_warm_up_is_no_straggler(save):
    path = save(*ranks([6 * MS, 10 * MS, 6 * MS], first=[500 * MS, 10 * MS, 6 * MS]))
    (finding,) = (it for it in report("findings", path) if it["rule"] == "straggler")
    assert "rank 1" in finding["title"]
    assert whatif(path, "--fix straggler")["gain_ns"] == finding["gain_ns"] == pytest.approx(4 * MS, abs=20 * US)


def test_a_wait_for_a_rank_that_has_not_begun_its_step_is_lost_to_the_straggler(save):
    apps = [Process(rank=rank, pid=rank + 1) for rank in range(3)]
    for app, start in zip(apps, [0, 8 * MS, 0], strict=True):
        app.range(start, 15 * MS, "ProfilerStep#1")
        for number, end in enumerate([10 * MS, 12 * MS, 14 * MS]):
            arrival = end - 10 * US if start else end - MS if number else MS
            app.launch(arrival - 10 * US, number + 1, arrival, end, "ncclDevKernel_AllReduce")
    (finding,) = (it for it in report("findings", save(*apps)) if it["rule"] == "straggler")
    assert finding["per_step_ns"] == pytest.approx(finding["wasted_ns"] / 3, rel=0.001)


def test_a_stage_of_a_pipeline_is_no_straggler(save):
    path = save(*ranks([6 * MS, 10 * MS], collective="SendRecv"))
    assert "other than a send or receive" in cuflow("whatif", path, "--fix=straggler", status=2).stderr


@pytest.mark.parametrize(("chosen", "predicted", "most"), [("0", 6, 11), ("0,1", 6, 11), ("0,1,2", 10, 10)])
def test_a_collective_without_all_its_ranks_may_be_all_waiting(save, chosen, predicted, most):
    said = whatif(save(*ranks([6 * MS, 6 * MS, 10 * MS])), f"--rank {chosen} --scale network=0")
    assert [said["predicted_ns"], said["most_ns"]] == pytest.approx([predicted * MS, most * MS], abs=20 * US)


@pytest.mark.parametrize("later", [0, 100])
def test_with_no_steps_a_straggler_loses_its_lateness_and_keeps_its_later_work(save, later):
    apps = [Process(rank=rank, pid=rank + 1) for rank in range(2)]
    for app, arrival in zip(apps, [0, 160 * MS], strict=True):
        app.launch(arrival, 1, arrival + 10 * US, 180 * MS, "ncclDevKernel_AllGather")
    apps[1].launch(161 * MS, 2, 180 * MS, (181 + later) * MS, "finish")
    assert whatif(save(*apps), "--fix straggler")["predicted_ns"] == pytest.approx((21 + later) * MS, rel=0.01)
    assert ("until a process or thread first calls CUDA", 160 * MS) in [
        (row["name"], row["path_ns"]) for row in report("path", save(*apps))
    ]


def overlapping(host, solve, syncs=False, steps=100, cuda=None):
    def step(cuda):
        host_phase(cuda, "load", host)
        for _ in range(20):
            cuda.launch("solve", solve / 20), cuda.work(10 * US)
        syncs and cuda.sync(7)

    return (cuda or Cuda()).loop(step, steps)


def test_work_that_the_next_step_hides_is_not_on_the_path(save):
    shares = {row["name"]: row["share"] for row in report("path", save(overlapping(5 * MS, 4 * MS)))}
    assert shares["load"] > 0.93 and shares["solve"] < 0.01


@pytest.mark.parametrize("selection", ["--step 30", "--range step:30", "--from 200ms --to 230ms"])
@pytest.mark.parametrize(
    ("host", "syncs", "change", "period"),
    [
        (5 * MS, True, "--fix sync", 5280 * US),
        (5 * MS, False, HALF, 5280 * US),
        (5 * MS, False, "--scale host:load=0.5", 4020 * US),
        (200 * US, False, "--scale host:load=0.5", 4020 * US),
        (200 * US, False, HALF, 2020 * US),
        (3 * MS, False, HALF, 3280 * US),
    ],
)
def test_a_selected_step_is_predicted_as_a_part_of_its_loop(save, selection, host, syncs, change, period):
    said = whatif(save(overlapping(host, 4 * MS, syncs)), f"{selection} {change}")
    assert said["predicted_ns"] == pytest.approx(period, rel=0.01)


@pytest.mark.parametrize(("host", "period"), [(5 * MS, 5280 * US), (MS, 4020 * US)])
def test_three_steps_gain_as_much_as_a_long_loop(save, host, period):
    said = whatif(save(overlapping(host, 4 * MS, syncs=True, steps=3)), "--fix sync")
    assert (said["steps"], said["predicted_ns"]) == (3, pytest.approx(period, rel=0.01))


@pytest.mark.parametrize("steps", [2, 3, 10])
@pytest.mark.parametrize(("factor", "period"), [(0.9, 3620 * US), (0.5, 3280 * US), (0, 3280 * US)])
def test_a_head_start_makes_no_step_quicker_than_its_host(save, steps, factor, period):
    cuda = Cuda()
    cuda.launch("earlier", 12 * MS)
    said = whatif(save(overlapping(3 * MS, 4 * MS, steps=steps, cuda=cuda)), f"--scale kernel:solve={factor}")
    assert said["predicted_ns"] == sum(row["path_ns"] for row in said["path"]) == pytest.approx(period, rel=0.01)
    assert ("load" in [row["name"] for row in said["path"] if row["share"] > 0.3]) == (factor < 0.9)


@pytest.mark.parametrize(("code", "lag", "period"), [(2, None, 4200), (22, None, 5200), (2, 2, 4200)])
def test_a_wait_for_work_from_before_a_selection_is_not_the_hosts_pace(save, code, lag, period):
    numbers = itertools.count(10)

    def step(cuda):
        for _ in range(200):
            cuda.work(code * US), cuda.launch("solve", 40 * US)
        cuda.record(number := next(numbers))
        lag and cuda.sync(event=number - lag)

    said = whatif(save(Cuda().loop(step, 40)), f"--step 20 {HALF}")
    assert said["predicted_ns"] == pytest.approx(period * US, rel=0.05)


def test_a_first_step_that_is_short_already_gains_no_more(save):
    sizes = iter([MS, 4 * MS, 4 * MS, 4 * MS])

    def step(cuda):
        size = next(sizes)
        host_phase(cuda, "load", size)
        cuda.launch("solve", size)
        cuda.sync(7)

    said = whatif(save(Cuda().loop(step, 4)), "--fix sync")
    assert (said["steps"], said["predicted_ns"]) == (4, pytest.approx((2 + 7 + 4 + 4) * MS / 4, rel=0.01))


def test_a_line_of_python_can_be_made_faster():
    path = ROOT / "tests/fixtures/planted.cuflow"
    said = whatif(path, r"--scale host:planted.py:22\b=0")
    assert report("path", path)[0]["name"] == "Signals.__getitem__ (planted.py:22)"
    assert 17 * MS < said["predicted_ns"] < 26 * MS < 58 * MS < said["measured_ns"]


def test_the_profilers_own_work_is_no_part_of_a_prediction(save):
    def step(cuda):
        cuda.trace.event(SPAN, cuda.now, cuda.now + MS, None, {3: 100, 6: "CUPTI flushes buffers", 8: "overhead"})
        cuda.work(MS)
        gpu_bound(cuda, False)

    said = whatif(save(Cuda().loop(step)))
    assert said["replayed_ns"] - said["predicted_ns"] == MS


def test_findings_are_ranked_by_what_their_cure_gains(save):
    path = save(Cuda().loop(lambda cuda: synced(cuda, False)))
    [finding] = report("findings", path)
    assert finding["gain_ns"] == pytest.approx(700 * US, rel=0.03)
    gains = [row["gain_ns"] for row in report("findings", ROOT / "tests/fixtures/planted.cuflow") if row["gain_ns"]]
    assert len(gains) > 1 and gains == sorted(gains, reverse=True)


@pytest.mark.parametrize(
    "options",
    [
        *(f"--scale {what}=0.5" for what in ("kernel:absent", "phase:absent", "host:absent", "loader", "network")),
        *(f"--fix {what}" for what in ("sync:absent", "copies", "straggler")),
    ],
)
def test_a_change_that_matches_nothing_is_an_error(save, options):
    path = save(Cuda().loop(lambda cuda: gpu_bound(cuda, False)))
    message = f"run.cuflow: {options} matches nothing in the steps, which leave out set-up, warm-up and breaks: "
    assert message in cuflow("whatif", path, *options.split(), status=2).stderr


@pytest.mark.parametrize("change", ["kernel:x", "kernel:(=1", "kernel:x=-1", "kernel:x=nan", "class:co=1", "gemm=1"])
def test_a_malformed_change_is_refused(change):
    assert "invalid value" in cuflow("whatif", "absent", "--scale", change, status=2).stderr


@pytest.mark.parametrize("seed", range(10))
def test_times_that_make_no_sense_end_in_an_answer(save, seed):
    dice, apps = random.Random(seed), [Process(rank=rank, pid=rank + 1) for rank in range(2)]
    calls = "cudaLaunchKernel", "cudaDeviceSynchronize", "cudaStreamWaitEvent", "cudaGraphLaunch", "cudaFree"
    for app in apps:
        for _ in range(300):
            start, other, correlation = dice.randrange(MS), dice.randrange(MS), dice.randrange(100)
            app.call(start, start + dice.randrange(50 * US), correlation, dice.choice(calls), dice.randint(1, 3))
            name = dice.choice(["gemm", "ncclKernel"])
            app.kernel(other, other + dice.randrange(50 * US), correlation, name, dice.randint(7, 9))
    said = whatif(save(*apps), "--scale kernel:gemm=0.5")
    assert said["dropped_waits"] > 0 and said["predicted_ns"] == sum(row["path_ns"] for row in said["path"])


def test_an_export_shows_the_path_and_the_waits_between_streams(save, tmp_path):
    path = save(Cuda().loop(lambda cuda: branches([900] * 2, [1500] * 2)(cuda, False), 5))
    for name in "out.pftrace", "out.json":
        cuflow("convert", path, "-o", tmp_path / name)
        slices, waits = query(
            tmp_path / name,
            "select name, dur from slice where category = 'critical_path' order by ts",
            """select a.name source, b.name target from flow join slice a on a.id = slice_out
               join slice b on b.id = slice_in where a.category = 'kernel' order by b.ts""",
        )
        assert sum(row["dur"] for row in slices) == sum(row["wall_ns"] for row in report("steps", path))
        assert [row["name"] for row in slices if "GPU" in row["name"]][:3] == [
            f"GPU 0 stream {it}" for it in (7, 20, 7)
        ]
        assert [(row["source"], row["target"]) for row in waits] == [("prepare", "side"), ("side", "finish")] * 5


def test_every_real_trace_replays_to_its_own_time():
    for name in json.loads((corpus() / "expected.json").read_text()):
        said = whatif(corpus() / name)
        assert said["replayed_ns"] == pytest.approx(said["measured_ns"], rel=0.01), name
        assert sum(row["path_ns"] for row in report("path", corpus() / name)) == said["replayed_ns"], name


def test_a_selected_range_ends_before_the_ranges_around_it(save):
    app = Process()
    app.range(0, 100 * MS, "main")
    app.range(MS, 3 * MS, "solve")
    app.launch(MS, 1, MS + 10, 2 * MS)
    assert whatif(save(app), "--range solve")["measured_ns"] == 2 * MS


def in_one_call(cuda):
    cuda.call("cuModuleLoadData", cuda.now + 8 * MS)


def between_calls(cuda):
    for _ in range(20):
        cuda.work(400 * US)
        cuda.call("cudaPointerGetAttributes")


@pytest.mark.parametrize("stall", [in_one_call, between_calls])
def test_a_stall_with_calls_in_it_is_worth_its_length_and_no_graph_removes_it(save, stall):
    def step(cuda):
        cuda.launch("solve", 100 * US)
        with cuda.phase("prepare"):
            stall(cuda)
        cuda.launch("solve", 100 * US)
        cuda.launch("finish", 100 * US)
        cuda.sync()

    path = save(Cuda().loop(step, 40))
    (finding,) = (finding for finding in report("findings", path) if finding["rule"] == "host_stall")
    assert finding["gain_ns"] == pytest.approx(8 * MS, rel=0.03)
    assert whatif(path, "--fix graph")["predicted_ns"] > 8 * MS


def test_a_cure_gains_nothing_from_the_start_up_of_a_trace_with_no_steps(save):
    cuda, lengths = Cuda(), random.Random(1)
    cuda.call("cudaMalloc", 5000 * MS)
    cuda.launch("fill", 100 * US)
    cuda.work(3000 * MS)
    cuda.launch("copy", 100 * US)
    # Its module is loaded first, and its kernel starts before it returns.
    cuda.call("cudaLaunchKernel", cuda.now + 4000 * MS)
    cuda.trace.kernel(cuda.now - 2 * US, cuda.now, cuda.calls, "first")
    for number in range(400):
        cuda.launch(f"kernel_{number}", 100 * US)
        cuda.work(lengths.randrange(40, 60) * MS)
        cuda.launch(f"other_{number}", 100 * US)
        cuda.call("cudaMalloc", cuda.now + 20 * MS)
    findings = {finding["rule"]: finding for finding in report("findings", save(cuda))}
    for rule, each in ("host_stall", 50 * MS), ("steady_allocation", 20 * MS):
        assert 350 * each < findings[rule]["wasted_ns"] < 410 * each
        assert findings[rule]["gain_ns"] == pytest.approx(findings[rule]["wasted_ns"], rel=0.02)


def test_a_pause_in_recording_is_no_host_code(save):
    cuda = Cuda()
    for number in range(30):
        cuda.launch(f"kernel_{number}", 100 * US)
        cuda.work(20 * MS)
        if number % 3 == 1:
            cuda.trace.note(GAP, "not sampled", start=cuda.now, end=cuda.now + 30 * MS)
            cuda.work(30 * MS)
    cuda.launch("finish", 100 * US)
    path = save(cuda)
    rows = {row["name"]: row["path_ns"] for row in report("path", path)}
    assert (rows["a pause in recording"], rows["host code"]) == (300 * MS, 600 * MS)
    (finding,) = report("findings", path)
    assert finding["gain_ns"] == pytest.approx(600 * MS, rel=0.01)


def test_the_untraced_program_has_no_inspections():
    path = ROOT / "tests/fixtures/metrics.cuflow"
    said = whatif(path)
    inspections = next(row["path_ns"] for row in report("path", path) if "inspection" in row["name"])
    assert inspections > said["measured_ns"] / 2
    assert said["untraced_ns"] == pytest.approx(said["measured_ns"] - inspections, rel=0.01)
    stall = next(it for it in report("findings", path) if it["rule"] == "host_stall")
    # The code between an inspection and the next operation gains too, though the GPU is not known to have been idle.
    assert stall["wasted_ns"] <= stall["gain_ns"] < 1.5 * stall["wasted_ns"]


def test_a_stall_that_work_mostly_hides_is_worth_the_rest(save):
    def step(cuda):
        cuda.launch("solve", 200 * MS)
        cuda.work(203 * MS)

    (finding,) = report("findings", save(Cuda().loop(step, 40)))
    assert finding["gain_ns"] == pytest.approx(3 * MS, rel=0.02)


def rarely_slow(cuda, number, place):
    for _ in range(100):
        cuda.launch("solve", 100 * US)
    cuda.sync()
    if number % 300 == place:
        with cuda.phase("save"):
            cuda.work(900 * MS)
    if number % 10 == 3:
        with cuda.phase("log"):
            cuda.work(10 * MS)


@pytest.mark.parametrize("place", [0, 225])
def test_a_sample_of_a_long_trace_gives_rare_slow_steps_their_due(save, place):
    numbers = itertools.count()
    path = save(Cuda().loop(lambda cuda: rarely_slow(cuda, next(numbers), place), 2100))
    (stall,) = (finding for finding in report("findings", path) if finding["rule"] == "host_stall")
    whole = whatif(path, "--scale host:save=0")
    assert stall["gain_ns"] == pytest.approx(whole["untraced_ns"] - whole["predicted_ns"], rel=0.05)


def hides_a_stall(cuda, number):
    cuda.sync(7)
    if number % 20 == 19:
        cuda.work(60 * MS)


def syncs_for_a_while(cuda, number):
    if 1500 <= number < 3500:
        cuda.sync(7), cuda.work(MS)


@pytest.mark.parametrize(("ending", "within"), [(hides_a_stall, 0.05), (syncs_for_a_while, 0.3)])
def test_a_sample_of_a_long_trace_gives_the_gain_of_a_sync(save, ending, within):
    numbers = itertools.count()

    def step(cuda):
        for _ in range(50):
            cuda.launch("solve", 100 * US)
        ending(cuda, next(numbers))

    path = save(Cuda().loop(step, 5000))
    (sync,) = (finding for finding in report("findings", path) if finding["rule"] == "sync_in_loop")
    assert sync["gain_ns"] == pytest.approx(whatif(path, "--fix sync")["gain_ns"], rel=within)


@pytest.mark.parametrize("seed", range(30))
def test_a_few_steps_predict_what_a_long_loop_takes_after_any_head_start(save, seed):
    rng = random.Random(seed)
    host, earlier, factor = rng.randint(1, 6) * MS, rng.choice([0, 5, 30]) * MS, rng.choice([0, 0.3, 0.6, 0.9, 1.5])
    parts = [(rng.random(), rng.random()) for _ in range(4)]
    code, work = map(sum, zip(*parts, strict=True))

    def run(solve, steps):
        def step(cuda):
            for before, length in parts:
                cuda.work(host * before / code), cuda.launch("solve", solve * length / work)

        cuda = Cuda()
        cuda.launch("earlier", earlier)
        return cuda.loop(step, steps)

    said = whatif(save(run(7 * MS, rng.randint(4, 6))), f"--scale kernel:solve={factor}")
    assert said["replayed_ns"] == said["measured_ns"]
    assert said["predicted_ns"] == pytest.approx(max(host, 7 * MS * factor), rel=0.03)

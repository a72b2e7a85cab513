"""`cuflow open`, as a server and in a real browser."""

import json
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
from support import CUFLOW, ROOT, cuflow
from synthetic import Process, write

# No test that passes this loads the page.
LOCAL_UI = ("--ui", "http://127.0.0.1", "--no-browser")


def job(path, ranks):
    processes = [Process(host="node", rank=rank) for rank in ranks]
    for process, rank in zip(processes, ranks, strict=True):
        for number in range(rank + 1):
            process.launch(number * 100, number, number * 100 + 20, number * 100 + 50)
    return write(path, *processes)


def in_browser(tmp_path, *args):
    return json.loads(subprocess.check_output([ROOT / "tests/tools/uiopen", tmp_path / "shot.png", CUFLOW, *args]))


def test_the_trace_appears_with_its_threads_and_then_its_gpu(tmp_path):
    shown = in_browser(tmp_path, job(tmp_path / "run.cuflow", [4]))
    assert (shown["kernels"], shown["arrows"]) == (5, 5)
    assert shown["title"].startswith("run.cuflow")
    assert shown["tracks"][-5:] == [
        "rank 4: app on node 100",
        "main thread 100",
        "GPU 0",
        "stream 7",
        "queue depth",
    ]


def test_a_window_fills_the_screen_though_a_long_range_crosses_it(tmp_path):
    app = Process()
    app.range(0, 10**12, "epoch")
    app.launch(5 * 10**9, 1, 5 * 10**9 + 20, 5 * 10**9 + 50)
    shown = in_browser(tmp_path, write(tmp_path / "run.cuflow", app), "--from", "4s", "--to", "6s")
    assert shown["visible"] == [4 * 10**9, 6 * 10**9]


def test_steps_come_first_and_a_flame_chart_is_under_its_thread(tmp_path):
    app = Process()
    for step in range(3):
        app.range(step * 100, step * 100 + 100, f"step {step}")
        app.launch(step * 100, step, step * 100 + 10, step * 100 + 20)
    app.sample(0, 300, ("/job/train.py", 20, "main"))
    tracks = in_browser(tmp_path, write(tmp_path / "run.cuflow", app))["tracks"]
    order = ["steps", "main thread", "sampled stacks", "GPU 0"]
    assert [start for name in tracks for start in order if name.startswith(start)] == order


def test_ranks_appear_in_order(tmp_path):
    shown = in_browser(tmp_path, job(tmp_path / "run.cuflow", [10, 0, 2]))
    assert [name.split(":")[0] for name in shown["tracks"] if name.startswith("rank")] == [
        "rank 0",
        "rank 2",
        "rank 10",
    ]
    assert shown["pinned"] == [f"stream 7 of rank {rank}" for rank in (0, 2, 10)]


@pytest.fixture
def serve(tmp_path):
    run, servers = job(tmp_path / "run.cuflow", [0]), []

    def start():
        pipe = subprocess.PIPE
        servers.append(subprocess.Popen([CUFLOW, "open", run, *LOCAL_UI], stdout=pipe, stderr=pipe, text=True))
        return servers[-1].stdout.readline().strip(), servers[-1].stderr.readline()

    yield start
    for server in servers:
        server.terminate()
        server.communicate()


def fetch(address):
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address).read()


def test_it_serves_on_loopback_behind_a_random_path(tmp_path, serve):
    (address, hint), (other, _) = serve(), serve()
    url = urllib.parse.urlparse(address)
    assert len(url.path) > 32 and url.path != urllib.parse.urlparse(other).path
    assert f"ssh -N -L {url.port}:127.0.0.1:{url.port}" in hint
    assert f" 0100007F:{url.port:04X} " in Path("/proc/net/tcp").read_text()

    cuflow("convert", tmp_path / "run.cuflow", "-o", tmp_path / "run.pftrace")
    assert fetch(address + "trace") == (tmp_path / "run.pftrace").read_bytes()
    for path in ("/", "/trace", url.path + "other"):
        with pytest.raises(urllib.error.HTTPError, match="404"):
            fetch(f"http://{url.netloc}{path}")
    assert "cannot use port" in cuflow("open", tmp_path, *LOCAL_UI, "--port", url.port, status=2).stderr


def test_it_answers_only_to_a_loopback_name_on_any_port(serve):
    address = serve()[0] + "trace"
    for host in "localhost:9000", "127.0.0.1:9000", "[::1]:9000", "LOCALHOST":
        assert fetch(urllib.request.Request(address, headers={"Host": host})) == fetch(address)
    for host in "example.test", "127.0.0.1.example.test:80", "localhost.example.test", "localhost:80@example.test", "":
        with pytest.raises(urllib.error.HTTPError, match="403"):
            fetch(urllib.request.Request(address, headers={"Host": host}))


def test_the_ui_must_be_a_web_address(tmp_path):
    assert "http://" in cuflow("open", tmp_path, "--no-browser", "--ui", "perfetto", status=2).stderr

"""NCCL's structured payloads, from NVIDIA's own NVTX headers to the exports and the hang report."""

import subprocess
from pathlib import Path

import nvidia
import pytest
from jobs import eventually
from recorded import Recording
from support import check

DOUBLE = """
import cuflow
from contextlib import contextmanager
from ctypes import CDLL, c_uint64
nccl = CDLL({!r})
@contextmanager
def call(name, communicator=0, size=0, peer=-1):
    nccl.begin(name.encode(), c_uint64(communicator), c_uint64(size), peer)
    yield
    nccl.end()
def called(*args):
    with call(*args):
        pass
"""
A, B = "0xf00000000000000a", "0x000000000000000b"


@pytest.fixture(scope="module")
def prelude(tmp_path_factory):
    library, source = tmp_path_factory.mktemp("nccl") / "libnccl.so", Path(__file__).parents[1] / "double_nccl.cpp"
    include = nvidia.package(nvidia.NVTX) / "include"
    subprocess.run(["g++", "-w", "-shared", "-fPIC", f"-I{include}", source, "-o", library, "-ldl"], check=True)
    return DOUBLE.format(str(library))


def identities(slices):
    keys = "collective", "communicator", "sequence", "message bytes"
    return [tuple(it["args"].get(key) for key in keys) for it in slices]


def test_kernels_get_the_identity_of_their_call_or_group(start_job, prelude, run):
    job = start_job()
    job.do(prelude)
    job.do(f"""
        nccl.begin(b"ncclCommInitRank", c_uint64(0), c_uint64(0), -1)
        nccl.end_with_payload(0, c_uint64(0))
        for name, communicator in ("ncclAllReduce", {A}), ("ncclNewOne", {B}), ("ncclAllGather", {A}):
            with call(name, communicator, 5 << 30):
                gpu.launch()
        gpu.launch()
        cuflow.stop()
        called("ncclAllReduce", {A}, 1)
        cuflow.start()
        with call("ncclSend", {A}, 8, 0):
            gpu.launch()
        for second in {A}, {B}:
            called("ncclGroupStart")
            for communicator in {A}, second:
                called("ncclGroupStart")
                called("ncclBroadcast", communicator, 100)
                called("ncclGroupEnd")
            with call("ncclGroupEnd"):
                gpu.launch()
    """)
    job.end()
    recording = Recording(run)
    assert identities(recording.slices("kernel")) == [
        ("AllReduce", A, 1, 5 << 30),
        ("NewOne", B, 1, 5 << 30),
        ("AllGather", A, 2, 5 << 30),
        (None, None, None, None),
        ("Send", A, None, 8),
        ("Broadcast", A, 4, 200),
        ("Broadcast", None, None, 200),
    ]
    ranges = {it["name"]: it["args"] for it in recording.slices("nvtx")}
    assert (ranges["ncclCommInitRank"], ranges["ncclSend"]["peer"]) == ({"domain": "NCCL"}, 0)
    assert ranges["ncclGroupEnd"]["grouped calls"] == 2


def test_the_schemas_of_nccl_2_16_to_2_24(start_job, prelude, run):
    job = start_job()
    job.do(prelude)
    job.do("""
        for function, size_name, other in [
            (b"ncclAllGather", b"Message size [bytes]", None),
            (b"ncclBroadcast", b"Bytes", b"Root"),
            (b"ncclSend", b"Bytes", b"Peer rank"),
            (b"ncclRecv", b"Bytes", b"Peer rank"),
        ]:
            nccl.begin_old(function, size_name, c_uint64(64), other, 3)
            nccl.end()
    """)
    job.end()
    slices = Recording(run).slices("nvtx")
    assert identities(slices) == [(name, None, None, 64) for name in ["AllGather", "Broadcast", "Send", "Recv"]]
    assert [it["args"].get("peer") for it in slices] == [None, None, 3, 3]


def test_calls_that_not_all_ranks_make_take_no_number(start_job, prelude, run):
    job = start_job()
    job.do(prelude)
    job.do(f"""
        called("ncclGroupStart"), called("ncclGroupSimulateEnd"), called("ncclGroupStart")
        called("ncclPutSignal", {A}, 8, 1)
        nccl.begin_wait(c_uint64({A})), nccl.end()
        called("ncclGroupEnd"), called("ncclAllReduce", {A}, 4)
    """)
    job.end()
    expected = [
        ("PutSignal", A, None, 8),
        ("WaitSignal", A, None, 0),
        ("PutSignal", A, None, 8),
        ("AllReduce", A, 1, 4),
    ]
    assert identities(Recording(run).slices("nvtx")[3:]) == expected


def test_communicators_that_come_and_go_are_all_numbered(start_job, prelude, run):
    job = start_job()
    job.do(prelude)
    job.do(f"""
        cuflow.stop()
        for communicator in range(100, 40_000):
            called("ncclAllReduce", communicator, 4)
            nccl.begin(b"ncclCommAbort", c_uint64(0), c_uint64(0), -1)
            nccl.end_with_payload(3, c_uint64(communicator))
        cuflow.start()
        called("ncclAllReduce", {A}, 4)
    """)
    job.end()
    assert identities(Recording(run).slices("nvtx")) == [("AllReduce", A, 1, 4)]


def test_a_hang_names_the_collective_and_how_far_each_rank_got(start_job, prelude, run):
    for rank, (communicator, count) in enumerate([(A, 2), (A, 2), (A, 2), (A, 3), (B, 7)]):
        job = start_job(RANK=rank, WORLD_SIZE=5)
        job.do(prelude)
        job.do(f"for _ in range({count}): called('ncclAllReduce', {communicator}, 64)")
        if rank < 2:
            stuck = "gpu.launch(name=b'ncclDevKernel', times=(0, 0), is_unfinished=True)"
            job.do(f"with call('ncclAllReduce', {A}, 4096): {stuck}")
    expected = (
        f"ranks 0-1 wait in AllReduce #3 of 4096 bytes on communicator {A}; "
        "rank 2 never launched it (its last was #2); rank 3 has called it, with no stalled GPU work; "
        "rank 4 has no recent call on that communicator"
    )
    eventually(lambda: "ranks 0-1" in str(check(run, status=1)["waiting"]))
    waiting = check(run, status=1)["waiting"]
    assert waiting["summary"] == expected
    collective = {"operation": "AllReduce", "bytes": 4096, "communicator": A, "sequence": 3}
    assert waiting["groups"][0]["processes"][0]["streams"][0]["collective"] == collective

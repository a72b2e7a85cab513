"""The streams, events and edges that the recorder reads from calls, with a double of CUPTI."""

import json

from support import cuflow


def test_calls_that_order_work_say_what_they_name(with_doubles):
    code = """
        calls = {
            "cuEventRecord": (0xE1, 21),
            "cuStreamWaitEvent": (22, 0xE1),
            "cuEventSynchronize": (0xE1,),
            "cuStreamSynchronize": (0,),
            "cuStreamSynchronize_ptsz": (0,),
            "cuLaunchHostFunc": (2,),
        }
        gpu, stream = Gpu(more_calls=[*calls, "cuStreamCreate"]), ctypes.c_size_t(30)
        creations = [("cuStreamCreate", (ctypes.addressof(stream), flags)) for flags in (1, 0)]
        for name, words in [*calls.items(), *creations]:
            parameters = (ctypes.c_size_t * len(words))(*words)
            gpu.cupti.double_pass(parameters)
            gpu.called(name)
        gpu.call("cuEventRecord", 0, 2000)
        gpu.call("cuEventRecord", 1, 2000, result=400)
        gpu.cupti.double_edge(ctypes.c_size_t(5), ctypes.c_size_t(4))
    """
    lines = cuflow("dump", with_doubles(code).folder, "--format", "json").stdout.splitlines()
    rows = [json.loads(line) for line in lines]
    said = [row["args"] for row in rows if row["name"] == "Dependency"]
    assert [(it["kind"], it.get("stream"), it.get("event", 0)) for it in said] == [
        ("Record", 21, 0xE1),
        ("StreamWait", 22, 0xE1),
        ("EventSync", None, 0xE1),
        ("StreamSync", 7, 0),
        ("StreamSync", 8, 0),
        ("HostFunction", 8, 0),
        ("BlockingStream", 30, 0),
    ]
    assert [(row["args"]["node"], row["args"]["after"]) for row in rows if row["name"] == "Graph edge"] == [(5, 4)]

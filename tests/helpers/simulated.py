"""Runs a program on a made-up CUDA, which keeps CUDA's order and has fixed delays. It shares no code with cuflow."""

import contextlib
from collections import defaultdict

from synthetic import CONTEXT, DEPENDENCY, GRAPH_EDGE, KERNEL, MEMCPY, Process, optional

US, MS = 1000, 1_000_000
CALL, LAUNCH, GAP, WAKE, QUEUE = 4 * US, 3 * US, US, 2 * US, 1024
RECORD, STREAM_WAIT, STREAM_SYNC, EVENT_SYNC, HOST_FUNCTION, BLOCKING_STREAM, BATCH = range(1, 8)
DEFAULT = 7


class Cuda:
    def __init__(self, records_order=True, **identity):
        self.trace, self.records_order, self.thread = Process(**identity), records_order, None
        self.trace.table(CONTEXT, {1: 1, 3: optional(DEFAULT)})
        self.now, self.calls, self.free, self.events, self.ends = 0, 0, defaultdict(lambda: -GAP), {}, []
        self.blocking, self.batch_ready, self.graphs = set(), 0, set()

    def call(self, name, until=0, **order):
        start, self.calls = self.now, self.calls + 1
        self.now = max(self.now + (WAKE if "Synchronize" in name else CALL), until)
        self.trace.call(start, self.now, self.calls, name, self.thread)
        if order and self.records_order:
            columns = {6: order["kind"], 7: optional(order.get("stream")), 8: order.get("event", 0)}
            self.trace.event(DEPENDENCY, start, start, self.calls, columns)

    @contextlib.contextmanager
    def phase(self, name):
        start = self.now
        yield
        self.trace.range(start, self.now, name)

    def work(self, length):
        self.now += int(length)

    def queue(self, stream, length):
        others = self.blocking if stream == DEFAULT else {DEFAULT} if stream in self.blocking else set()
        start = max(self.now + LAUNCH, *(self.free[it] + GAP for it in {stream, *others}))
        self.free[stream] = start + int(length)
        self.ends.append(self.free[stream])
        return start, self.free[stream], self.calls

    def launch(self, name, length, stream=DEFAULT, in_call=0):
        self.call("cudaLaunchKernel", max(self.now + in_call, self.ends[-QUEUE] if len(self.ends) >= QUEUE else 0))
        self.trace.kernel(*self.queue(stream, length), name, stream)

    def launch_on(self, gpu, length, name="solve"):
        """On its stream 20 + `gpu`."""
        self.call("cudaLaunchKernel")
        self.trace.work(KERNEL, *self.queue(20 + gpu, length), 20 + gpu, {3: gpu, 6: self.trace.symbol(name)})

    def upload(self, length, stream=DEFAULT, is_pinned=True):
        start = max(self.now + CALL + LAUNCH, self.free[stream] + GAP)
        self.free[stream] = start + length
        self.call("cudaMemcpyAsync", 0 if is_pinned else self.free[stream])
        columns = {6: 1 << 24, 7: 1, 8: 1 + is_pinned, 9: 3}
        self.trace.work(MEMCPY, start, start + length, self.calls, stream, columns)

    def download(self, stream):
        self.call("cudaMemcpyAsync")
        self.trace.work(MEMCPY, *self.queue(stream, 2 * US), stream, {6: 4, 7: 2, 8: 3, 9: 2})

    def replay(self, nodes, stream=DEFAULT):
        """Each node is a name, a length, a branch and the positions of the nodes that it follows."""
        self.call("cudaGraphLaunch")
        first, ends = max(self.now + LAUNCH, self.free[stream] + GAP), []
        for number, (name, length, branch, follows) in enumerate(nodes, 1):
            start = max((ends[it] + GAP for it in follows), default=first)
            ends.append(start + int(length))
            self.trace.work(
                KERNEL, start, ends[-1], self.calls, stream + branch, {4: number, 6: self.trace.symbol(name)}
            )
            if self.records_order and number not in self.graphs:
                self.graphs.add(number)
                for before in follows:
                    self.trace.event(GRAPH_EDGE, 0, 0, None, {4: number, 6: before + 1})
        self.free[stream] = max(ends)

    def create_blocking(self, stream):
        self.blocking.add(stream)
        self.call("cudaStreamCreate", kind=BLOCKING_STREAM, stream=stream)

    def record(self, event, stream=DEFAULT):
        self.events[event] = self.free[stream]
        self.call("cudaEventRecord", kind=RECORD, stream=stream, event=event)

    def wait(self, event, stream=DEFAULT):
        self.free[stream] = max(self.free[stream], self.events.get(event, -GAP))
        self.call("cudaStreamWaitEvent", kind=STREAM_WAIT, stream=stream, event=event)

    def order(self, first, then):
        self.record(1, first)
        self.wait(1, then)

    def host_function(self, length, stream=DEFAULT):
        self.call("cudaLaunchHostFunc", kind=HOST_FUNCTION, stream=stream)
        self.free[stream] += length

    def sync(self, stream=None, event=None):
        if event:
            self.call("cudaEventSynchronize", self.events.get(event, 0) + WAKE, kind=EVENT_SYNC, event=event)
        elif stream:
            self.call("cudaStreamSynchronize", self.free[stream] + WAKE, kind=STREAM_SYNC, stream=stream)
        else:
            self.call("cudaDeviceSynchronize", max(self.free.values(), default=0) + WAKE)

    def batch(self, each, taking=20 * US, ahead=2):
        """A worker takes `each` for a batch, and stays at most so many `ahead`."""
        start, self.batch_ready = self.now, max(self.batch_ready + int(each), self.now - ahead * int(each))
        self.now = max(self.now + taking, self.batch_ready)
        self.trace.range(start, self.now, "DataLoader wait")
        columns = {3: self.trace.pid, 6: BATCH, 11: self.now - start}
        self.trace.event(DEPENDENCY, self.now, self.now, None, columns)

    def loop(self, step, steps=40, before=lambda cuda, number: None):
        for number in range(steps):
            before(self, number)
            with self.phase(f"step {number}"):
                step(self)
        return self

"""PyTorch programs that know nothing of cuflow. usage: torch_marked.py CASE DEVICE"""

import copy
import gc
import json
import pickle
import sys
import threading

import torch
from torch import nn

DEVICE = sys.argv[2]


class Block(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.inner, self.breaks = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), breaks

    def forward(self, x):
        x = self.inner(x).sin()
        if self.breaks:
            torch._dynamo.graph_break()
        return x.cos()


class Model(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Block(breaks) for _ in range(2)), nn.Linear(8, 1)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Samples(torch.utils.data.Dataset):
    transform = nn.ReLU()

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return self.transform(torch.full((8,), float(index)))


def train():
    model = Model().to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for workers in 0, 2:
        for batch in torch.utils.data.DataLoader(Samples(), batch_size=4, num_workers=workers):
            optimizer.zero_grad()
            model(batch.to(DEVICE)).sum().backward()
            optimizer.step()
    gc.collect()


def adversarial():
    """Two optimisers of one class, and a validation pass after each epoch."""
    maker, judge = nn.Linear(8, 8).to(DEVICE), nn.Linear(8, 1).to(DEVICE)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (judge, maker)]
    loader = torch.utils.data.DataLoader(Samples(), batch_size=4)
    for _ in range(2):
        for batch in loader:
            for optimizer in optimizers:
                judge(maker(batch.to(DEVICE))).sum().backward()
                optimizer.step()
        with torch.no_grad():
            for batch in loader:
                maker(batch.to(DEVICE))


def survives():
    """What hooks tend to break."""
    model, x = Model().to(DEVICE), torch.ones(4, 8, device=DEVICE)
    before, expected = pickle.dumps(model), model(x)
    assert len(pickle.dumps(model)) == len(before) and b"cuflow" not in pickle.dumps(model)
    copies = [pickle.loads(before), copy.deepcopy(model), torch.fx.symbolic_trace(model), torch.jit.trace(model, x)]
    copies.append(torch.export.export(model, (x,)).module())
    assert all(torch.equal(other(x), expected) for other in copies)
    torch.jit.script(model.blocks[0].inner)(x)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for failing in lambda: model(x[:, :3]), lambda: optimizer.step(lambda: 1 / 0), expected.backward:
        try:
            failing()
        except (RuntimeError, ZeroDivisionError):
            continue
        raise AssertionError("it should have raised")
    worker = threading.Thread(target=nn.Softplus(), args=(x,))
    worker.start()
    worker.join()
    nn.Identity()(x)


def compiled():
    """Prints the size of each graph, and what torch.compile counted."""
    sizes, x = [], torch.ones(4, 8, device=DEVICE)

    def backend(graph, _):
        sizes.append(sum(node.op.startswith("call") for node in graph.graph.nodes))
        return graph.forward

    hooked, in_place = Model().to(DEVICE), Model().to(DEVICE)
    hooked.head.register_forward_hook(lambda module, inputs, output: output + 1)
    in_place.compile(backend=backend)
    model = Model(breaks=True).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    for function in (
        torch.compile(Model().to(DEVICE), backend=backend, fullgraph=True),
        torch.compile(hooked, backend=backend, fullgraph=True),
        torch.compile(nn.Linear(8, 8).to(DEVICE), backend=backend, fullgraph=True),
        torch.compile(Model(breaks=True).to(DEVICE), backend=backend),
        in_place,
        torch.compile(step, backend=backend),
        lambda _: torch.compile(optimizer.step, backend=backend)(),
        torch.compile(Model().to(DEVICE), backend="aot_eager", dynamic=True),
    ):
        torch._dynamo.reset()
        for _ in range(3):
            function(x)
        sizes.append(None)
    counters = torch._dynamo.utils.counters
    print(json.dumps([sizes, sum(counters["graph_break"].values()), counters["frames"], counters["stats"]]))


def inductor():
    """Prints the last loss of a model that is compiled to Triton kernels and CUDA graphs."""
    torch.manual_seed(0)
    model, x = torch.compile(Block().to(DEVICE), mode="reduce-overhead"), torch.ones(4, 8, device=DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(8):
        optimizer.zero_grad()
        (loss := model(x).sum()).backward()
        optimizer.step()
    print(f"{loss.item():.3f}", torch._dynamo.utils.counters["stats"])


def profiled():
    model, x = Model().to(DEVICE), torch.ones(4, 8, device=DEVICE)
    model(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(x)
    model(x)
    print(sum(event.name == "aten::linear" for event in profile.events()))


def captured():
    """A whole step as one graph, a graphed module, and torch.compile's own graphs. Prints what they compute."""
    torch.manual_seed(0)
    model, x = Model().cuda(), torch.ones(4, 8, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        optimizer.zero_grad()
        loss = model(x).sum()
        loss.backward()
        optimizer.step()
        return loss.detach()

    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = step()
    for _ in range(20):
        graph.replay()
    results = [loss.item(), torch.cuda.make_graphed_callables(Model().cuda(), (x,))(x).sum().item()]
    reduced = torch.compile(Model().cuda(), backend="cudagraphs")
    with torch.no_grad():
        results += [reduced(x).sum().item() for _ in range(3)]
    print(results)


if __name__ == "__main__":
    globals()[sys.argv[1]]()

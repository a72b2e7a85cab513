"""Prints how many operations each graph holds, for each way to use a phase under torch.compile."""

import json

import cuflow
import torch


def graphs(function, **options):
    sizes = []

    def backend(graph, _):
        sizes.append(sum(node.op.startswith("call") for node in graph.graph.nodes))
        return graph.forward

    compiled = torch.compile(function, backend=backend, **options)
    for _ in range(2):
        with cuflow.phase("outside"):
            compiled(torch.ones(4))
    return sizes


@cuflow.phase("decorated")
def decorated(x):
    return x.cos()


@cuflow.phase("generator")
def generator(x):
    yield x + 1


def block(x):
    with cuflow.phase("block"):
        return decorated(next(generator(x.sin())))


def broken(x):
    with cuflow.phase("broken"):
        x = x.sin() + 1
        torch._dynamo.graph_break()
        return x.cos()


many = [cuflow.phase("many")(eval(f"lambda x: x + {number}")) for number in range(10)]
print(json.dumps([graphs(block, fullgraph=True), graphs(broken), [graphs(one, fullgraph=True) for one in many]]))

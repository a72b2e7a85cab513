"""A training loop whose kernels are known in advance, by phase. The argument scales the work of one kernel."""

import sys

import cuflow
import torch


class Double(torch.autograd.Function):
    """Two kernels forward, and three backward on PyTorch's own thread."""

    @staticmethod
    def forward(context, values):
        return (values * 4) / 2

    @staticmethod
    def backward(context, gradient):
        return (gradient * 8) / 2 / 2


@cuflow.phase("optimizer")
def update(weights):
    with torch.no_grad():
        weights.sub_(weights.grad, alpha=0.01)
    weights.grad = None


scale = float(sys.argv[1]) if len(sys.argv) > 1 else 1
weights = torch.ones(1 << 24, device="cuda", requires_grad=True)
batch = torch.ones(1 << 24).pin_memory()
noise = torch.ones(int(scale * (1 << 26)), device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph), cuflow.phase("captured"):
    noise.sin_()

for step in range(50):
    with cuflow.phase(f"step {step}"):
        with cuflow.phase("data"):
            target = batch.cuda(non_blocking=True)
            graph.replay()
        with cuflow.phase("forward"):
            output = Double.apply(weights)
        with cuflow.phase("backward"):
            output.backward(target)
        update(weights)
print(f"{weights[0].item():.3f}")

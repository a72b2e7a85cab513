"""PyTorch kernels that work in place, and a training step that is rolled back, for test_replays.py."""

import cuflow
import torch

torch.manual_seed(0)
pinned = torch.ones(1 << 20).pin_memory()
ones = pinned.cuda()
ones.mul_(2)
matrix = torch.ones(512, 512, device="cuda")
matrix.addmm_(matrix.clone(), matrix.clone())
index = torch.zeros(1 << 20, dtype=torch.long, device="cuda")
torch.zeros(4, device="cuda").index_add_(0, index, torch.randn(1 << 20, device="cuda"))
print(ones.sum().item(), matrix[0, 0].item())

model = torch.nn.Linear(64, 64).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=1)
before = model.weight.cpu()
with cuflow.checkpoint() as saved:
    model(torch.ones(8, 64, device="cuda")).sum().backward()
    optimizer.step()
    print(model.weight.cpu().equal(before), end=" ")
    saved.restore()
print(model.weight.cpu().equal(before))

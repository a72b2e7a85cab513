"""Collectives of known sizes on two communicators, each of one rank."""

import torch
import torch.distributed as dist

dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda", 0))
other = dist.new_group([0])
values, copy = torch.ones(1024, device="cuda"), torch.empty(1024, device="cuda")
for _ in range(3):
    dist.all_reduce(values)
dist.all_gather_into_tensor(copy, values)
dist.all_gather_into_tensor(copy[:256], values[:256], group=other)
# Alone, a rank gets a kernel of NCCL's only by sending to itself.
for request in dist.batch_isend_irecv([dist.P2POp(dist.isend, values, 0), dist.P2POp(dist.irecv, copy, 0)]):
    request.wait()
torch.cuda.synchronize()
dist.destroy_process_group()

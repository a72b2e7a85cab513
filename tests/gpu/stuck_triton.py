"""A Triton kernel whose second program is stuck for four seconds."""

import torch
import triton
import triton.language as tl


@triton.jit
def await_flag(flag):
    if tl.program_id(0) == 1:
        end = tl.extra.cuda.globaltimer() + 4_000_000_000
        while (tl.load(flag, volatile=True) == 0) & (tl.extra.cuda.globaltimer() < end):  # spins
            pass


await_flag[(2,)](torch.zeros(1, dtype=torch.int32, device="cuda"))
print("waiting", flush=True)
torch.cuda.synchronize()

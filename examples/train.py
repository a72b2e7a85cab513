"""A few training steps of a small transformer, with the NVTX ranges that a real script might have.

cuflow record -o run -- python train.py
"""

import sys

import torch
from torch import nn
from torch.cuda import nvtx

WIDTH, BATCH, LENGTH, VOCABULARY = 1024, 32, 512, 8192


def train(steps: int) -> None:
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, batch_first=True)
    layers = [nn.Embedding(VOCABULARY, WIDTH), nn.TransformerEncoder(layer, 4), nn.Linear(WIDTH, VOCABULARY)]
    model = nn.Sequential(*layers).to("cuda", torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters())
    batches = torch.randint(VOCABULARY, (steps, BATCH, LENGTH)).pin_memory()
    loader = torch.cuda.Stream()

    for step, batch in enumerate(batches):
        with nvtx.range(f"step {step}"):
            with nvtx.range("load"), torch.cuda.stream(loader):
                tokens = batch.cuda(non_blocking=True)
            torch.cuda.current_stream().wait_stream(loader)
            with nvtx.range("forward"):
                loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
            with nvtx.range("backward"):
                loss.backward()
            with nvtx.range("optimizer"):
                optimizer.step()
                optimizer.zero_grad()
            print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    train(int(sys.argv[1]) if len(sys.argv) > 1 else 20)

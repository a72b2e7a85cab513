"""Trains with three faults and no annotation: a slow line in its data set, an .item(), and one slow step.

usage: planted.py WORKERS
"""

import sys
import time

import torch
from torch import nn

STEPS, SLOW_STEP, BATCH = 60, 44, 4
WORKERS = int(sys.argv[1])


class Signals(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS * BATCH

    def __getitem__(self, index):
        signal = torch.full((64,), float(index))
        time.sleep(0.015 * WORKERS or 0.005)  # the slow line
        return signal


def save_checkpoint():
    time.sleep(0.25)  # the slow step


def main():
    model = nn.Sequential(nn.Linear(64, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 1)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
    for step, batch in enumerate(torch.utils.data.DataLoader(Signals(), BATCH, num_workers=WORKERS)):
        loss = model(batch.cuda().repeat(2048, 1)).square().mean()
        if step == SLOW_STEP:
            save_checkpoint()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        last_loss = loss.item()  # the wait
    print(step + 1, last_loss > 0)


if __name__ == "__main__":
    main()

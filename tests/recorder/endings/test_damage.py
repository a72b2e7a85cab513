"""Seeded damage to real files, read by every command. CUFLOW_FUZZ_CASES asks for more of it."""

import functools
import json
import os
import random
import struct
import subprocess
import sys
from collections import defaultdict

import pytest
import synthetic
from recorded import environment, record
from specified import columns
from support import ROOT, cuflow
from synthetic_memory import bouncing

CASES = int(os.environ.get("CUFLOW_FUZZ_CASES", 60))
COUNTS = "kernels", "copies", "memsets", "api_calls", "ranges", "marks", "other"
HIDDEN = ".killed.cuflow.slots"


def chunks_of(data):
    """The start and end of each, as far as they follow one another."""
    found, at = [], 12
    while data[at : at + 4] == b"\xcfchk":
        found.append((at, at := at + 64 + int.from_bytes(data[at + 8 : at + 12], "little")))
    return found


@pytest.fixture
def originals(tmp_path, doubles, client):
    """Sets of files by name. The first of each is the input."""

    def recorded(name, *program, **settings):
        lines = cuflow("env", "-o", tmp_path / name, "--format", "plain").stdout.splitlines()
        variables = dict(line.split("=", 1) for line in lines) | {"PYTHONPATH": ROOT / "tests/recorder"}
        libraries = f"{doubles}/driver-13:{doubles}/cupti-13"
        subprocess.run(program, env=environment(LD_LIBRARY_PATH=libraries, **variables, **settings))
        return [file.read_bytes() for file in sorted((tmp_path / name).iterdir(), reverse=True, key=is_visible)]

    def is_visible(file):
        return file.suffix == ".cuflow"

    def archived(*inputs):
        cuflow("archive", *inputs, "--force", "-o", out := tmp_path / "packed.cuflow.zst")
        return out.read_bytes()

    [replayed] = recorded("replayed", sys.executable, "-c", "from double import *; Gpu().replay()")
    killed, hidden = recorded("killed", client, "kill", "600", CUFLOW_MEMORY_KIB=1024)
    [salvaged] = record(tmp_path / "salvaged", client, "kill", "600", status=-9).files
    train = ROOT / "tests/fixtures/train.cuflow"
    return {
        "recording": {"run.cuflow": replayed},
        "archive": {"run.cuflow.zst": archived(tmp_path / "replayed", tmp_path / "killed")},
        "killed": {"killed.cuflow": killed, HIDDEN: hidden},
        "hidden": {"killed.cuflow": killed, HIDDEN: hidden},
        "salvaged": {"run.cuflow": salvaged.read_bytes()},
        "training": {"run.cuflow": train.read_bytes()},
        "training archive": {"run.cuflow.zst": archived(train)},
    }


@functools.cache
def used_pages(data):
    """Reserved space is nearly all of an unfinished file."""
    return [at for at in range(0, len(data), 256) if any(data[at : at + 256])]


def damaged(original, rng):
    data, pages, chunks = bytearray(original), used_pages(original), chunks_of(original)

    def stretch():
        if chunks and rng.random() < 0.3:
            return slice(*rng.choice(chunks))
        start = min(rng.choice(pages) + rng.choice([0, rng.randrange(256)]), len(original) - 1)
        return slice(start, start + rng.choice([1, 8, 64, 512, 4096]))

    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        one, other = sorted([stretch(), stretch()], key=lambda it: it.start)
        match rng.choice(["flip", "cut", "zero", "noise", "swap", "repeat", "delete", "append"]):
            case "flip" if data:
                data[rng.randrange(one.start, one.stop) % len(data)] ^= 1 << rng.randrange(8)
            case "cut":
                del data[other.start :]
            case "zero":
                data[one] = bytes(len(data[one]))
            case "noise":
                data[one] = rng.randbytes(len(data[one]))
            case "swap":
                data[other], data[one] = data[one], data[other]
            case "repeat":
                data[one] *= 2
            case "delete":
                del data[one]
            case _:
                data += rng.choice([bytes(16), rng.randbytes(9), data[one], original])
    return bytes(data)


def read(folder, files, extra=()):
    """What check says and what the JSON export holds. Either is None if the command refused the file by name."""
    folder.mkdir(exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    path = folder / next(iter(files))

    def run(command, *options):
        done = cuflow(command, path, *options, status=None, timeout=60)
        assert done.returncode in (0, 1, 2) and "panicked" not in done.stderr, done.stderr
        assert done.returncode != 2 or path.name in done.stderr, done.stderr
        return done if done.returncode != 2 else None

    checked = run("check", "--format", "json")
    run("convert", "-o", folder / "out.pftrace")
    export = run("convert", "-o", folder / "out.json") and (folder / "out.json").read_bytes()
    for command in extra:
        run(*command)
    return checked and json.loads(checked.stdout), export


def test_damage_never_passes_as_whole(tmp_path, originals):
    whole = {name: read(tmp_path / name, files) for name, files in originals.items()}
    assert all(summary["findings"] == [] for summary, _ in whole.values())
    outcomes = defaultdict(list)
    for seed in range(CASES):
        rng = random.Random(seed)
        [name] = rng.choices(list(originals), [12, 12, 4, 4, 6, 1, 1])
        files = dict(originals[name])
        victim = HIDDEN if name == "hidden" else next(iter(files))
        files[victim] = damaged(files[victim], rng)
        print(seed, name, end=": ")
        summary, export = read(tmp_path / name, files)
        if summary and name != "hidden" and any(summary[key] > whole[name][0][key] for key in COUNTS):
            outcome = "invented events"
        elif summary is None or summary["findings"]:
            outcome = "noticed"
        elif export == whole[name][1]:
            outcome = "lost nothing"
        else:
            outcome = "passed as whole"
        outcomes[outcome].append(seed)
        print(outcome)
    print({outcome: len(seeds) for outcome, seeds in outcomes.items()})
    assert outcomes["passed as whole"] + outcomes["invented events"] == []
    assert len(outcomes["noticed"]) > 0.8 * CASES


EXTREMES = [0, 1, 2, 255, 2**16, 2**31, 2**32 - 1, 2**32, 2**62, 2**63 - 1, 2**63, 2**63 + 1, 2**64 - 2, 2**64 - 1]


def hostile(chunk, rng):
    """The chunk with some values changed, and checksums that are right."""
    head = list(struct.unpack("<IIIQQQQQ", chunk[4:56]))
    found = columns(chunk[64:])
    for _ in range(rng.choice([1, 2, 8])):
        key = rng.choice([*found, (rng.randrange(1, 13), rng.randrange(4))])
        values = found.setdefault(key, [0] * head[2])
        for place in rng.sample(range(len(values)), min(len(values), rng.choice([1, 2, len(values)]))):
            values[place] = rng.randbytes(9) if key == (0, 0) else rng.choice([*EXTREMES, rng.choice(values)])
    texts = [synthetic.varint(len(text)) + text for text in found.pop((0, 0), [])[1:]]
    payload = synthetic.column(0, 0, 1, texts)
    payload += b"".join(synthetic.column(*key, 0, [*map(synthetic.varint, values)]) for key, values in found.items())
    if rng.random() < 0.5:
        head[4:] = 2**63, 2**63 - 1, 0, 2**64 - 1
    if rng.random() < 0.2:
        head[rng.randrange(3, 8)] = rng.choice(EXTREMES)
    if rng.random() < 0.1:
        head[0] = rng.choice([*range(12), *range(64, 78)])
    kind, _, rows, source, *times = head[:6]
    return synthetic.seal(kind, source, rows, struct.unpack("<2q", struct.pack("<2Q", *times)), head[6:], payload)


def test_hostile_values_under_right_checksums_break_no_command(tmp_path, originals):
    stuck = synthetic.Process(rank=1, world_size=2, wall=10**18, producer="cuflow")
    stuck.launch(0, 1, 10, 20)
    stuck.call(30, 10**10, 2, unfinished=True)
    stuck.range(0, 10**10, "step 1", unfinished=True)
    stuck.pending(10**9, 2, "ncclAllReduce")
    stuck.note(synthetic.LAST_SEEN, "", start=10**10, end=10**10)
    data = originals["recording"]["run.cuflow"]
    chunks = [*dict.fromkeys(data[start:end] for start, end in chunks_of(data)[:-1]), *stuck.chunks(4096)]
    moving = bouncing()
    moving.module(0x1000, 0x2000, "/nowhere/app", "ab")
    moving.allocate(20, 1 << 30, 5000, call=7, stack=[0x1010, 0x1020])
    moving.name(30, 4096, "part", 9000)
    moving.pool(40, 1 << 20)
    moving.free(10**7, 0)
    chunks += moving.chunks(4096)
    others = [["check"], ["report"], ["dump"], ["archive", "--force", "-o", tmp_path / "out.cuflow.zst"]]
    for seed in range(CASES // 3):
        rng = random.Random(seed)
        print(seed)
        changed = [hostile(chunk, rng) if rng.random() < 0.25 else chunk for chunk in chunks]
        file = synthetic.write_chunks(tmp_path / "made.cuflow", changed).read_bytes()
        summary, export = read(tmp_path / "hostile", {"run.cuflow": file}, others)
        assert summary and "traceEvents" in json.loads(export), seed

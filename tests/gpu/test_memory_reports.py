"""From a real GPU's migrations and allocations to what the report says of them."""

import subprocess
from collections import Counter
from pathlib import Path

import known
import pytest
from recorded import record
from support import report

MIB = 1 << 20


@pytest.fixture
def run(tmp_path, memory, cupti):
    return lambda name, *options: record(tmp_path / "run", memory, name, options=options, CUFLOW_CUPTI=cupti).folder


def place_of(comment):
    lines = Path(__file__).with_name("memory.cu").read_text().splitlines()
    return next(f"(memory.cu:{number})" for number, line in enumerate(lines, 1) if line.endswith(f"// {comment}"))


def totals(trace):
    found = Counter()
    for row in report("unified", trace):
        found[row["direction"]] += row["bytes"]
    return found


def test_each_array_gets_its_bytes(run):
    known.assert_bounce(run("bounce", "--unified"))


def test_totals_agree_with_nsight_systems(tmp_path, memory, nsys):
    faults = ["--cuda-um-cpu-page-faults=true", "--cuda-um-gpu-page-faults=true", "--sample=none", "--cpuctxsw=none"]
    command = [nsys, "profile", "--trace=cuda", *faults, "--export=sqlite", "-o", tmp_path / "nsys", memory, "bounce"]
    subprocess.run(command, check=True, capture_output=True, timeout=60)
    ours = record(tmp_path / "run", memory, "bounce", options=["--unified"]).folder
    assert totals(ours) == totals(tmp_path / "nsys.sqlite") == {"htod": 14 * MIB, "dtoh": 10 * MIB}


def test_an_address_that_is_used_again(run):
    unnamed = f"Array::Array {place_of('the call site')} in set up"
    moved = {
        (row["allocation"], row["direction"]): row["bytes"] for row in report("unified", run("reuse", "--unified"))
    }
    assert moved == {(name, way): 2 * MIB for name in ("first", "second", unnamed) for way in ("htod", "dtoh")}


@pytest.mark.parametrize("options", [[], ["--page-align"]])
def test_a_shared_page_is_ambiguous_until_it_is_padded(run, options):
    rows = report("unified", run("share-a-page", "--unified", *options))
    assert {row["allocation"] for row in rows if row["ambiguous_bytes"]} == (set() if options else {"left", "right"})


def test_the_peak_and_the_leak(run):
    rows = [row for row in report("memory", run("every-kind", "--memory", "--stacks")) if row["memory"] == "device"]
    assert rows[0]["name"] == "weights"
    assert rows[0]["peak_bytes"] == (64 + 3 + 7 + 9 + 11 + 12) * MIB + 1024
    [leak] = [row for row in rows if row["unfreed_bytes"]]
    assert leak["unfreed_bytes"] == 3 * MIB
    assert leak["site"].endswith(place_of("the leak"))
    assert any(frame.startswith("main") for frame in leak["stack"])

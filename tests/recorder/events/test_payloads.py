"""Events that are named by a structured payload."""

import pytest
from recorded import record


@pytest.fixture(scope="module")
def payloads(build_client):
    return build_client("payload_client")


STRINGS = ["pointer", "point", "fixed", "short", "16 \U0001f600", "32 é", "handle", "counted", "apart"]


@pytest.mark.parametrize(
    ("program", "names"),
    [
        ("strings", [*STRINGS, "from base", "from here"]),
        ("layouts", ["aligned", "packed", "offset", "nested", "later"]),
        ("bad", ["cut", "schema", "schema", "schema", ""]),
        ("many", [str(number) for number in range(5000)]),
    ],
)
def test_a_message_entry_names_the_event(run, payloads, program, names):
    assert [event["name"] for event in record(run, payloads, program).slices("nvtx")] == names


def test_the_last_message_of_a_range_counts(run, payloads):
    events = [
        (event["name"], event["args"].get("category")) for event in record(run, payloads, "ranges").slices("nvtx")
    ]
    plain = [(name, None) for name in ["pushed", "started", "renamed", "renamed"]]
    assert events == [*plain, ("in attributes", "io"), ("in attributes", "io"), ("attribute", "io")]

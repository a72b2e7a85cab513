"""Nsight Systems' records of MPI give the answers that `--mpi` does."""

import os
import shutil
import sqlite3
import subprocess

import pytest
from support import ROOT, check, cuflow, query, report

WORLD, HALF = 900, 901


def thread(rank):
    return (100 + rank) << 24 | 100 + rank


@pytest.fixture
def export(tmp_path):
    """Rank 0 sends two messages, which rank 1 waits for at once. Rank 1 then comes late to an all-reduce."""
    database = sqlite3.connect(tmp_path / "mpi.sqlite")
    names = ["MPI_Init", "MPI_Send", "MPI_Irecv", "MPI_Waitall", "MPI_Sendrecv", "MPI_Allreduce", "MPI_Bcast"]
    init, send, post, wait, exchange, reduce, broadcast = range(len(names))
    call, ranks = "start, end, globalTid, textId", range(3)
    messages = [(100 + 10 * at, 105 + 10 * at, thread(0), send, WORLD, 7, 1, 40, None) for at in (0, 1)]
    messages += [(50 + 10 * at, 55 + 10 * at, thread(1), post, WORLD, 7, 0, 40, 11 + at) for at in (0, 1)]
    for rank in 0, 1:
        messages += [(300, end, thread(rank), exchange, HALF, 8, rank, 4, None) for end in (300, 320)]
    tables = {
        "StringIds(id, value)": enumerate(names),
        "MPI_RANKS(globalTid, rank)": [(thread(rank), rank) for rank in ranks],
        "MPI_COMMUNICATORS(rank, timestamp, commHandle, parentHandle, localRank, size, groupRoot, groupRootUid)": [
            *[(rank, 9, WORLD, 0, rank, 3, None, None) for rank in ranks],
            *[(rank, 250, HALF, WORLD, 1 - rank, 2, 1, 0) for rank in (0, 1)],
        ],
        f"MPI_OTHER_EVENTS({call})": [(1, 10, thread(rank), init) for rank in ranks],
        f"MPI_P2P_EVENTS({call}, commHandle, tag, remoteRank, size, requestHandle)": messages,
        f"MPI_START_WAIT_EVENTS({call}, requestHandle)": [(70, 200, thread(1), wait, 11 + at) for at in (0, 1)],
        f"MPI_COLLECTIVES_EVENTS({call}, commHandle, size, recvSize)": [
            *[(900 if rank == 1 else 400, 1000, thread(rank), reduce, WORLD, 21, 21) for rank in ranks],
            *[(1100, 1200, thread(rank), broadcast, WORLD, None if rank else 24, 8) for rank in ranks],
            *[(1300, 1400, thread(rank), reduce, WORLD, 24, 24) for rank in ranks],
        ],
    }
    for table, rows in tables.items():
        database.execute(f"create table {table}")
        database.executemany(f"insert into {table.split('(')[0]} values ({'?,' * table.count(',')}?)", rows)
    database.commit()
    return tmp_path / "mpi.sqlite"


def arrows(path):
    cuflow("convert", path, "-o", trace := path.with_name(path.name + ".pftrace"))
    return query(trace, "select count(*) n from flow")[0][0]["n"]


def test_a_call_with_several_rows_counts_once_and_gets_its_arrows(export):
    rows = {(row["rank"], row["name"]): row for row in report("mpi", export)}
    assert [rows[1, name]["count"] for name in ("MPI_Waitall", "MPI_Sendrecv")] == [1, 1]
    assert [rows[rank, "MPI_Allreduce"]["wait_ns"] for rank in range(3)] == [500, 0, 500]
    assert arrows(export) == 4


def test_past_the_limit_every_call_is_kept_and_none_is_matched(export):
    with sqlite3.connect(export) as database:
        numbers = "with recursive n(at) as (select 2000 union all select at + 1 from n limit 2000000)"
        database.execute(f"{numbers} insert into MPI_OTHER_EVENTS select 2 * at, 2 * at + 1, {thread(2)}, 1 from n")
    summary = check(export)
    assert summary["other"] == 2_000_019 and "over 2 million MPI calls" in str(summary["notes"])


def test_a_size_is_one_ranks_part_or_else_unknown(export):
    sizes = {(row["operation"], row["bytes"], row["count"]) for row in report("collectives", export)}
    assert sizes == {("MPI_Allreduce", 7, 3), ("MPI_Bcast", 8, 3), ("MPI_Allreduce", None, 3)}


def test_a_real_report_and_its_export_agree_with_a_recording(tmp_path):
    nsys = os.environ.get("CUFLOW_TEST_NSYS") or shutil.which("nsys") or pytest.skip("needs nsys, or CUFLOW_TEST_NSYS")
    job = ["mpirun.openmpi", "--oversubscribe", "--allow-run-as-root", "-n", "4", tmp_path / "heat", "uneven"]
    for command in (
        ["mpicc.openmpi", "-O2", ROOT / "examples/heat.c", "-o", "heat"],
        [nsys, "profile", "--trace=mpi", "--sample=none", "--cpuctxsw=none", "--export=sqlite", "-o", "heat", *job],
    ):
        subprocess.run(command, check=True, cwd=tmp_path, capture_output=True, timeout=100)
    cuflow("record", "--mpi", "-o", tmp_path / "run", "--", *job)

    def answers(path):
        calls = {(row["rank"], row["name"], row["count"]) for row in report("mpi", path)}
        return calls, arrows(path), "wait for rank 3" in cuflow("report", path, "--section", "mpi").stdout

    assert answers(tmp_path / "heat.nsys-rep") == answers(tmp_path / "heat.sqlite") == answers(tmp_path / "run")

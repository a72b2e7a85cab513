"""`--mpi` under both real libraries, at four ranks."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from support import CUFLOW, ROOT, check, cuflow, query, report
from synthetic import LABEL, Process, write

HERE = Path(__file__).parent
RING = [(rank, (rank + 1) % 4) for rank in range(4)]
SECOND = 10**9


class Library:
    def __init__(self, name, folder):
        self.name, self.folder, self.run, self.options = name, folder, folder / "run", []

    def build(self, source, *flags, compiler="mpicc"):
        command = [f"{compiler}.{self.name}", "-O1", "-w", *flags, source, "-o", self.folder / "program"]
        subprocess.run(command, check=True, cwd=self.folder)
        return self.folder / "program"

    def start(self, *program):
        options = ["--oversubscribe", "--allow-run-as-root"] if self.name == "openmpi" else []
        command = [CUFLOW, "record", "--mpi", *self.options, "-o", self.run, "--"]
        command += [f"mpirun.{self.name}", *options, "-n", "4", *program]
        # mpi4py's wheel looks for MPICH under the name that it has outside Debian.
        if self.name == "mpich":
            (self.folder / "libmpi.so.12").symlink_to(next(Path("/usr/lib").glob("*/libmpich.so.12")))
        environment = {**os.environ, "MPI4PY_MPIABI": self.name, "LD_LIBRARY_PATH": str(self.folder)}
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment)

    def record(self, *program):
        with self.start(*program) as job:
            output = job.communicate(timeout=100)[0]
        assert job.returncode == 0, output
        assert check(self.run)["findings"] == []
        events = map(json.loads, cuflow("dump", self.run, "--format", "json").stdout.splitlines())
        return [event for event in events if event["name"].startswith("MPI_")]

    def arrows(self, suffix=".pftrace"):
        """The call and the rank at each end."""
        cuflow("convert", self.run, "-o", trace := self.run.with_suffix(suffix))
        ends = """with ends as (select slice.id, iif(slice.category = 'arrow', around.name, slice.name) name,
                coalesce(process.name, parent.name) owner
            from slice join track on track.id = slice.track_id left join slice around on around.id = slice.parent_id
            left join track parent on parent.id = track.parent_id left join thread_track on thread_track.id = track.id
            left join thread using (utid) left join process using (upid))
            select a.name tail, a.owner sender, b.name head, b.owner receiver
            from flow join ends a on a.id = slice_out join ends b on b.id = slice_in"""
        rank = lambda owner: int(owner.split()[1].strip(":"))  # noqa: E731
        return Counter(
            (it["tail"], it["head"], rank(it["sender"]), rank(it["receiver"])) for it in query(trace, ends)[0]
        )


@pytest.fixture(params=["openmpi", "mpich"])
def library(request, tmp_path):
    if not shutil.which(f"mpirun.{request.param}"):
        pytest.skip(f"needs Debian's {request.param}, which tests/install installs")
    return Library(request.param, tmp_path)


def around_the_ring(*calls):
    return Counter((f"MPI_{tail}", f"MPI_{head}", *ends) for tail, head in calls for ends in RING)


def arguments(events, rank, name):
    found = [event["args"] for event in events if (event["rank"], event["name"]) == (rank, name)]
    return [{key: value for key, value in args.items() if key != "domain"} for args in found]


def test_every_way_to_pass_a_message_gets_its_arrow(library):
    events = library.record(library.build(HERE / "patterns.c"))
    expected = around_the_ring(
        ("Sendrecv", "Sendrecv"),
        ("Isend", "Recv"),
        *[("Send", "Waitall"), ("Startall", "Waitall")] * 2,
        ("Ssend", "Waitany"),
        ("Send", "Waitsome"),
        ("Send", "Test"),
        ("Sendrecv_replace", "Sendrecv_replace"),
    )
    assert library.arrows() == expected
    # From JSON, Perfetto turns an arrow round if its receive began first.
    assert library.arrows(".json").total() == expected.total()

    cuflow("convert", library.run, "--rank", "1", "-o", alone := library.folder / "alone.json")
    assert query(alone, "select count(*) n from flow") == [[{"n": 0}]]

    ends = {"destination": 2, "source": 0, "message bytes": 4}
    assert arguments(events, 1, "MPI_Sendrecv") == [{"communicator": "world", "tag": 1, **ends}]
    assert arguments(events, 1, "MPI_Sendrecv_replace")[0].items() >= ends.items()
    assert len(arguments(events, 1, "MPI_Test")) == 1
    rows = Counter(
        (it["operation"], it["bytes"], it["ranks"], it["count"]) for it in report("collectives", library.run)
    )
    assert (rows["MPI_Allreduce", 64, 2, 2], rows["MPI_Gather", 16, 4, 4], rows["MPI_Barrier", None, 4, 4]) == (2, 1, 1)


@pytest.mark.parametrize(("binding", "request_type"), [("mpi", "integer"), ("mpi_f08", "type(MPI_Request)")])
def test_fortran(library, binding, request_type):
    flags = f"-DBINDING={binding}", f"-DREQUEST={request_type}"
    events = library.record(library.build(HERE / "ring.F90", *flags, compiler="mpifort"))
    calls = "Init", "Irecv", "Send", "Wait", "Allreduce", "Finalize"
    assert [event["name"] for event in events if event["rank"] == 3] == [f"MPI_{call}" for call in calls]
    assert library.arrows() == around_the_ring(("Send", "Wait"))


def test_mpi4py(library):
    script = """
from mpi4py.MPI import COMM_WORLD as world
request = world.isend({"from": world.rank}, (world.rank + 1) % 4)
assert world.recv()["from"] == (world.rank + 3) % 4
request.wait()
world.Bcast(bytearray(100))
"""
    events = library.record(sys.executable, "-c", script)
    assert arguments(events, 2, "MPI_Bcast")[0]["message bytes"] == 100
    assert library.arrows() == around_the_ring(("Isend", "Mprobe"))


def test_a_straggler_is_named(library):
    library.record(library.build(HERE / "patterns.c"), "straggler")
    waits = {row["rank"]: row["wait_ns"] for row in report("mpi", library.run) if row["name"] == "MPI_Barrier"}
    assert min(waits, key=waits.get) == 2
    assert "The others wait for rank 2" in cuflow("report", library.run, "--section", "mpi").stdout


def test_a_rank_that_waits_is_sampled_at_its_own_line(library):
    library.options = ["--host-stacks"]
    source = ROOT / "examples/heat.c"
    line = next(at for at, text in enumerate(source.read_text().split("\n"), 1) if "MPI_Recv(" in text)
    # On a busy machine, the hang can show before the libraries' symbols have been read.
    said = hang_report(library, library.build(source, "-g"), awaited="(tag 7), at ")
    assert f"at main (heat.c:{line}), in MPI_Recv (" in said


def hang_report(library, program, awaited="Hang"):
    with library.start(program, "deadlock") as job:
        try:
            deadline = time.monotonic() + 90
            while awaited not in (said := cuflow("check", library.run, status=None).stdout):
                assert time.monotonic() < deadline, said
                time.sleep(0.5)
        finally:
            job.terminate()
    return said


def test_a_deadlock_is_explained_while_it_lasts(library):
    said = hang_report(library, library.build(ROOT / "examples/heat.c"))
    assert "3 ranks (0-2) wait in MPI_Allreduce #51; rank 3 waits in MPI_Recv from rank 0 (tag 7)" in said


def test_a_program_with_no_mpi_runs_as_before(tmp_path):
    assert cuflow("record", "--mpi", "--pytorch", "-o", tmp_path, "--", "echo", "hello").stdout == "hello\n"


@pytest.mark.parametrize(("last_work", "is_hang"), [(SECOND, True), (19 * SECOND, False)])
def test_a_long_wait_is_no_hang_while_another_rank_gets_on(tmp_path, last_work, is_hang):
    waiting, working = (Process(100 + rank, rank=rank, clock=1, producer="cuflow 1") for rank in (0, 1))
    waiting.table(LABEL, {1: 5, 2: 1, 4: "MPI"})
    waiting.range(0, 20 * SECOND, "MPI_Recv", unfinished=True, columns={8: 1})
    working.range(0, last_work, "solve")
    said = cuflow("check", write(tmp_path / "run.cuflow", waiting, working), status=int(is_hang)).stdout
    assert ("rank 0 waits in MPI_Recv; rank 1 exited" in said) == is_hang

"""MPI and native stacks, with several ranks on one real GPU."""

import shutil

import pytest
from recorded import record
from support import cuflow, report


@pytest.mark.skipif(not shutil.which("mpicxx"), reason="needs MPI")
@pytest.mark.parametrize("options", [[], ["--light"]])
def test_the_slow_rank_and_its_function_are_named(tmp_path, build, options):
    program = build("ranks", "-ccbin=mpicxx", "-O2", "-g")
    variables = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1, "OMPI_MCA_plm": "isolated"}
    options = ["--mpi", "--host-stacks", *options]
    recording = record(tmp_path / "run", "mpirun", "-n", 4, program, options=options, **variables)
    assert recording.counts("kernels", "unlinked") == (200, 0)
    assert [row["count"] for row in report("mpi", recording.folder) if row["name"] == "MPI_Allreduce"] == [50] * 4
    assert "The others wait for rank 3" in cuflow("report", recording.folder, "--section", "mpi").stdout
    assert "assemble" in str(report("blame", recording.folder, "--rank", 3)[0])

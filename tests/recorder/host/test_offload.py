"""`--offload` under real runtimes, which here offload to the host."""

import re
import shutil
import subprocess

import pytest
from recorded import record
from support import report

ACC = """
int main() {
    int data[100] = {0};
    #pragma acc enter data copyin(data)
    for (int step = 0; step < 3; step++) {
        #pragma acc parallel loop
        for (int i = 0; i < 100; i++) data[i]++;
    }
    #pragma acc update self(data)
    return data[7] != 3;
}
"""
OMP = """\
int main() {
    int data[100] = {0};
    for (int step = 0; step < 3; step++) {
        #pragma omp target map(tofrom: data)
        for (int i = 0; i < 100; i++) data[i]++;
    }
    #pragma omp target enter data map(to: data)
    #pragma omp target update from(data)
    return data[7] != 3;
}
"""
# GCC gives no lines, so this stands in for a runtime that does, with the declarations of GCC's header.
WITH_LINES = """
#include <acc_prof.h>
#include <dlfcn.h>
#include <stdlib.h>
static acc_prof_callback callbacks[acc_ev_last];
static void keep(acc_event_t event, acc_prof_callback callback, acc_register_t how) { callbacks[event] = callback; }
int main() {
    ((typeof(&acc_register_library))dlsym(dlopen(getenv("ACC_PROFLIB"), RTLD_NOW), "acc_register_library"))(keep, 0, 0);
    for (int line = 41; line <= 42; line++) {
        acc_prof_info info = {.valid_bytes = _ACC_PROF_INFO_VALID_BYTES, .src_file = "/a/step.f90", .line_no = line};
        acc_event_info event = {.other_event.parent_construct = acc_construct_kernels};
        callbacks[info.event_type = acc_ev_compute_construct_start](&info, &event, 0);
        callbacks[info.event_type = acc_ev_compute_construct_end](&info, &event, 0);
    }
}
"""


def build(folder, code, *command):
    (folder / "solver.c").write_text(code)
    subprocess.run([*command, "solver.c", "-o", "solver"], cwd=folder, check=True)
    return folder / "solver"


def phases(run):
    return {row["path"]: row["entered"] for row in report("phases", run)}


def test_openacc_under_gcc(run, tmp_path):
    program = build(tmp_path, ACC, "gcc", "-fopenacc", "-foffload=disable")
    record(run, program, options=["--offload"])
    assert phases(run) == {"acc parallel": 3, "acc enter data": 1, "acc update": 1}
    assert record(tmp_path / "plain", program).files == []


def test_openacc_has_the_lines_that_its_runtime_reports(run, tmp_path):
    record(run, build(tmp_path, WITH_LINES, "gcc"), options=["--offload"])
    assert phases(run) == {"acc kernels (step.f90:41)": 1, "acc kernels (step.f90:42)": 1}


def test_openmp_under_clang_has_the_address_of_each_directive(run, tmp_path):
    clang = shutil.which("clang-19") or pytest.skip("needs clang-19 and libomp-19-dev")
    flags = "-g", "-fopenmp", "-fopenmp-targets=x86_64-pc-linux-gnu"
    program = build(tmp_path, OMP, clang, *flags)
    record(run, program, options=["--offload"], LD_LIBRARY_PATH="/usr/lib/llvm-19/lib")
    found = {}
    for name, count in phases(run).items():
        directive, address = re.fullmatch(r"(.*) \(solver\+(.*)\)", name).groups()
        place = subprocess.run(["llvm-addr2line-19", "-e", program, address], capture_output=True, text=True).stdout
        found[directive] = count, int(place.split(":")[1].split()[0])
    # Clang gives no line to the call that starts a kernel.
    assert found == {"omp target": (3, 0), "omp target enter data": (1, 7), "omp target update": (1, 8)}


def test_the_users_own_tools_are_kept(tmp_path):
    variables = {"ACC_PROFLIB": "/a.so;/old/libcuflow-0.so", "OMP_TOOL_LIBRARIES": "/b.so"}
    shown = record(tmp_path, "printenv", *variables, options=["--offload"], **variables).done.stdout
    assert re.fullmatch(r"[^;]*/libcuflow-.*so;/a.so\n[^:]*/libcuflow-.*so:/b.so\n", shown)

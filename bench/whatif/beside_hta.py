"""cuflow's critical path beside HolisticTraceAnalysis's, on one range of one torch.profiler trace.

    python3 bench/whatif/beside_hta.py CUFLOW FOLDER ANNOTATION FIRST:LAST [CUFLOW'S SELECTION]

Both times include reading the file. They take turns, and each of HTA's is a new process. Its time is given with
and without importing it.
"""

import json
import statistics
import subprocess
import sys
import time
import timeit
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

TURNS = 9


def run_hta(folder: str, annotation: str, instances: str) -> tuple[dict[str, float], float, float]:
    launch = time.perf_counter()
    from hta.trace_analysis import TraceAnalysis

    start = time.perf_counter()
    steps = tuple(map(int, instances.split(":")))
    graph, _ = TraceAnalysis(trace_dir=folder).critical_path_analysis(0, annotation, steps)
    parts = graph.get_critical_path_breakdown()
    end = time.perf_counter()
    return parts.groupby("bound_by")["duration"].sum().to_dict(), end - launch, end - start


def main() -> None:
    cuflow, folder, annotation, instances, *selection = sys.argv[1:]
    command = [cuflow, "report", folder, *selection, "--section", "path", "--format", "json"]
    turns = []
    for _ in range(TURNS):
        with ProcessPoolExecutor(1) as process:
            theirs, *seconds = process.submit(run_hta, folder, annotation, instances).result()
        took = statistics.median(timeit.repeat(lambda: subprocess.check_output(command), number=1, repeat=5))
        turns.append([took, *seconds, *(it / took for it in seconds)])

    ours = Counter[str]()
    for row in json.loads(subprocess.check_output(command)):
        ours[row["kind"]] += row["path_ns"] / 1000
    for name, parts in ("HTA", theirs), ("cuflow", ours):
        listed = ", ".join(f"{kind or 'other'} {length:.0f}" for kind, length in parts.items() if length >= 1)
        print(f"{name}: {sum(parts.values()):.0f} us: {listed}")
    result = "cuflow took {0:.3f} s, and HTA {1:.2f} s: {3:.0f} times that. Once imported, {2:.2f} s: {4:.0f} times."
    print(result.format(*map(statistics.median, zip(*turns, strict=True))))


if __name__ == "__main__":
    main()

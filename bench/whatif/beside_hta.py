"""cuflow's critical path beside HolisticTraceAnalysis's, on one range of one torch.profiler trace.

    python3 bench/whatif/beside_hta.py CUFLOW FOLDER ANNOTATION FIRST:LAST [CUFLOW'S SELECTION]

Both times include reading the file. cuflow's is the median of five whole commands, and HTA's is given with and without
importing it.
"""

import json
import statistics
import subprocess
import sys
import time
import timeit
from collections import Counter


def main() -> None:
    cuflow, folder, annotation, instances, *selection = sys.argv[1:]
    launch = time.perf_counter()
    from hta.trace_analysis import TraceAnalysis

    start = time.perf_counter()
    steps = tuple(map(int, instances.split(":")))
    graph, _ = TraceAnalysis(trace_dir=folder).critical_path_analysis(0, annotation, steps)
    theirs = graph.get_critical_path_breakdown()
    middle = time.perf_counter()
    command = [cuflow, "report", folder, *selection, "--section", "path", "--format", "json"]
    took = statistics.median(timeit.repeat(lambda: subprocess.check_output(command), number=1, repeat=5))
    rows = json.loads(subprocess.check_output(command))

    ours = Counter[str]()
    for row in rows:
        ours[row["kind"]] += row["path_ns"] / 1000
    for name, parts in ("HTA", theirs.groupby("bound_by")["duration"].sum().to_dict()), ("cuflow", ours):
        listed = ", ".join(f"{kind or 'other'} {length:.0f}" for kind, length in parts.items() if length >= 1)
        print(f"{name}: {sum(parts.values()):.0f} us: {listed}")
    print(f"cuflow took {took:.3f} s.", end="")
    for what, seconds in ("HTA", middle - launch), ("Once imported, it", middle - start):
        print(f" {what} took {seconds:.2f} s, or {seconds / took:.0f} times as long.", end="")
    print()


if __name__ == "__main__":
    main()

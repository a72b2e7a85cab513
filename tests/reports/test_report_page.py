"""The HTML report, in a real browser."""

import json
import subprocess

from support import ROOT, cuflow
from synthetic import DROPPED, Process, write


def in_browser(tmp_path, trace, *clicks):
    assert cuflow("report", trace, "-o", tmp_path / "report.html").stdout == ""
    command = [ROOT / "tests/tools/reportshot", tmp_path / "report.html", tmp_path / "shot.png", *clicks]
    shown = json.loads(subprocess.check_output(command))
    assert (shown["trouble"], shown["scripts"], shown["images"], shown["overflows"]) == ([], 1, 0, False)
    assert shown["squeezed"] == 0
    return shown


def test_a_recording_has_its_plots_and_tables(tmp_path):
    shown = in_browser(tmp_path, ROOT / "tests/fixtures/train.cuflow")
    assert shown["title"] == "train.cuflow" and "caveat" not in shown
    assert all(section["rows"] for section in shown["sections"].values())
    assert all(
        shown["sections"][name]["drawn"] for name in ("budget", "steps", "gpu", "idle", "kernels", "phases", "ranks")
    )


def test_a_remark_goes_under_its_rows_name(tmp_path):
    _, (name, *rest) = in_browser(tmp_path, ROOT / "tests/fixtures/replay.cuflow")["sections"]["replay"]["rows"]
    assert name.startswith("atomic_sum") and name.endswith("first differs in sums, at offset 40.")
    assert (rest[0], rest[-1]) == ("differs", "73.4 us")


def test_tables_sort_by_value_and_hostile_names_stay_text(tmp_path):
    script, quote = "</script><script>console.log(1)</script>", "\"'><img src=x onerror=console.log(2)>&amp;"
    app = Process(host=script, rank=0)
    app.note(DROPPED, quote, 1)
    for number, (name, length) in enumerate([(script, 900), (quote, 20_000), ("a\x1b", 3_000_000), ("z" * 65536, 5)]):
        app.range(number * 10**7, number * 10**7 + 9 * 10**6, name)
        app.launch(
            number * 10**7 + 10**6, number, number * 10**7 + 2 * 10**6, number * 10**7 + 2 * 10**6 + length, name
        )
    trace = write(tmp_path / "<b>&amp;.cuflow", app, Process(host=quote, rank=1))
    shown = in_browser(tmp_path, trace, "kernels:total", "kernels:total", *["kernels:kernel"] * 3)
    assert shown["title"] == trace.name and quote in shown["caveat"]
    assert shown["sorted"] == [
        ["3.00 ms", "20.0 us", "900 ns", "5 ns"],
        ["5 ns", "900 ns", "20.0 us", "3.00 ms"],
        [quote, script, "a\\u{1b}", "z" * 63 + "…"],
        ["z" * 63 + "…", "a\\u{1b}", script, quote],
        ["a\\u{1b}", quote, script, "z" * 63 + "…"],
    ]
    assert shown["sections"]["ranks"]["rows"][0][0] == f"rank 0 on {script}"

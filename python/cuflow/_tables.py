"""Traces as Arrow tables, by way of `cuflow convert`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyarrow


class IncompleteTraceWarning(UserWarning):
    """Events are missing from a trace. Its `notes` table says which."""


def load(
    inputs: str | os.PathLike[str] | Iterable[str | os.PathLike[str]], *, options: Sequence[str] = ()
) -> dict[str, pyarrow.Table]:
    """Reads recordings, archives, other profilers' traces or folders of them, and returns each table by its name.

    `options` are those of `cuflow convert`, such as `["--step", "40"]`. Raises RuntimeError if that fails.
    """
    # Here, so that a program that only names phases imports little.
    import subprocess
    import tempfile

    try:
        import pyarrow
        import pyarrow.dataset
    except ImportError as missing:
        raise ImportError("cuflow.load needs pyarrow: pip install 'cuflow[arrow]'") from missing

    if isinstance(options, str):
        raise TypeError('options must be a list of words, such as ["--rank", "0"]')
    paths = [inputs] if isinstance(inputs, (str, os.PathLike)) else list(inputs)
    partitions = pyarrow.dataset.partitioning(pyarrow.schema({"host": "string", "rank": "int64"}), flavor="hive")
    # A signature can take kilobytes, and is the same at every launch.
    parquet = pyarrow.dataset.ParquetFileFormat(dictionary_columns=["full_name"])
    with tempfile.TemporaryDirectory(prefix="cuflow-") as scratch:
        output = os.path.join(scratch, "trace.parquet")
        command = [_find_command(), "convert", "-o", output, *options, "--", *paths]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
        if done.returncode != 0:
            raise RuntimeError(done.stderr.strip() or f"cuflow convert ended with status {done.returncode}")
        folders = {entry.name: entry.path for entry in os.scandir(output) if entry.is_dir()}
        tables = {
            name: pyarrow.dataset.dataset(folders[name], format=parquet, partitioning=partitions).to_table()
            for name in sorted(folders)
        }

    losses = tables["notes"].filter(tables["notes"]["loss"])
    if losses:
        first = "{kind}: {text}".format(**losses.slice(0, 1).to_pylist()[0])
        message = f"the trace is not whole ({first!r}); the table 'notes' has every loss, {len(losses)} in all"
        warnings.warn(message, IncompleteTraceWarning, stacklevel=2)
    return tables


def _find_command() -> str:
    """The one installed with this package, whose folder need not be on PATH, as in a notebook."""
    import importlib.metadata
    import shutil

    # `pip install --target` puts it here, and lists it somewhere else.
    beside = os.path.join(os.path.dirname(os.path.dirname(__file__)), "bin", "cuflow")
    wheels = importlib.metadata.distributions(name="cuflow")
    installed = (str(file.locate()) for wheel in wheels for file in wheel.files or () if file.name == "cuflow")
    command = next(filter(None, map(shutil.which, [beside, *installed, "cuflow"])), None)
    if command is None:
        raise RuntimeError("the cuflow command is neither installed with this package nor on PATH")
    return command

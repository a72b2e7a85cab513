"""Runs a query over cuflow's Parquet tables, with DuckDB or with Spark.

python run.py slowest_rank.sql 'fleet/*.parquet'
spark-submit run.py --spark slowest_rank.sql all.parquet
"""

import argparse
from pathlib import Path
from typing import Any

TABLES = ["processes", "gpus", "notes", "kernels", "copies", "memsets", "graph_runs"]
TABLES += ["calls", "ranges", "spans", "counters", "flows", "paging", "allocations", "stacks"]


def with_duckdb(tables: str) -> Any:
    import duckdb

    engine = duckdb.connect()
    for table in TABLES:
        files = f"{tables}/{table}/*/*/*.parquet".replace("'", "''")
        # Without the types, hosts named 007 and 7 would be one number.
        engine.sql(f"CREATE VIEW {table} AS FROM read_parquet('{files}', hive_types = {{host: TEXT, rank: BIGINT}})")
    return engine


def with_spark(tables: str) -> Any:
    from pyspark.sql import SparkSession

    engine = SparkSession.builder.getOrCreate()
    engine.conf.set("spark.sql.sources.partitionColumnTypeInference.enabled", "false")
    for table in TABLES:
        # The option lets one table span the folders of many conversions.
        rows = engine.read.option("ignoreInvalidPartitionPaths", "true").parquet(f"{tables}/{table}")
        rows.withColumn("rank", rows["rank"].cast("bigint")).createOrReplaceTempView(table)
    return engine


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("query", type=Path, help="a file of SQL")
    parser.add_argument("tables", help="an output of `cuflow convert`, or a pattern that matches many")
    parser.add_argument("--spark", action="store_true")
    args = parser.parse_args()
    if args.spark:
        with_spark(args.tables).sql(args.query.read_text()).show(100, truncate=60)
    else:
        with_duckdb(args.tables).sql(args.query.read_text()).show(max_rows=100)

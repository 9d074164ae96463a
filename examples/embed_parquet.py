"""Embed a column of every Parquet file in a folder, on a Dask cluster.

python examples/embed_parquet.py TEXTS/ VECTORS/ [--column text] [--model NAME] [--scheduler ADDRESS]

Each output file has its input's name and columns, and one more: `embedding`. A file that is already there is
skipped, so a job that was stopped can go on. Without --scheduler, the workers are processes on this machine.
"""

import argparse
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from dask.distributed import Client, as_completed

import ffncc


def embed_file(embedder, source, target, column):
    """Runs on a worker. It holds one batch of rows at a time, and a null text gets a null embedding."""
    vector = pa.list_(pa.float32())
    partial = target.with_name(f".{target.name}.partial")
    with pq.ParquetFile(source) as file:
        schema = file.schema_arrow.append(pa.field("embedding", vector))
        with pq.ParquetWriter(partial, schema) as writer:
            for rows in file.iter_batches(8192):
                texts = rows[column]
                vectors = embedder.encode([text or "" for text in texts.to_pylist()], show_progress_bar=False)
                embeddings = pa.array(list(vectors), vector, mask=texts.is_null().to_numpy(False))
                writer.write_batch(rows.append_column("embedding", embeddings))
    return partial.replace(target)


def embed_folder(client, embedder, texts, vectors, column="text"):
    sources = sorted(texts.resolve().glob("*.parquet"))
    if not sources or texts.resolve() == vectors.resolve():
        raise SystemExit(f"{texts}: give a folder with .parquet files, and another folder for the output")
    vectors.mkdir(parents=True, exist_ok=True)
    [shared] = client.scatter([embedder], hash=False)  # Each worker fetches it once.
    jobs = [
        client.submit(embed_file, shared, source, target, column, pure=False)
        for source in sources
        if not (target := vectors.resolve() / source.name).exists()
    ]
    for job in as_completed(jobs):
        print(f"wrote {job.result()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("texts", type=Path)
    parser.add_argument("vectors", type=Path)
    parser.add_argument("--column", default="text")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--scheduler", help="The address of a cluster whose workers share both folders.")
    given = parser.parse_args()
    # Dask runs one task on each core, so each call takes one thread.
    embedder = ffncc.compile(ffncc.load_model(given.model), threads=1)
    with Client(given.scheduler) if given.scheduler else Client(dashboard_address=None) as client:
        embed_folder(client, embedder, given.texts, given.vectors, given.column)


if __name__ == "__main__":
    main()

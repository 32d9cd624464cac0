"""Measures mixed batches with document boundaries against datasets, litdata and grain.

    sh scripts/peers.sh
    .venv-peers/bin/python scripts/bench_loading.py DATA

DATA holds the JSON Lines files named in CORPORA. Every contender reads the same tokenised records from
its own files, one set per source, shuffles them, mixes the sources in equal numbers of records, and delivers
int64 tokens with their boundaries. None rewrites the mixture. Start-up is not timed.

Trimtab's rows marked "all tensors" also create the positions and the target, context and sequence indices
that its own tasks read. No peer has to create them.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
from figures import format_median_range, print_machine_info, print_table

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from framework.app.process import keep_freed_memory

# For each source, its file and its field.
CORPORA = {
    "long": [("text/speeches", "text"), ("text/tolstoy", "text"), ("text/shakespeare", "text")],
    "short": [("text/tang_poems", "text"), ("sft/gsm8k", "question"), ("sft/gsm8k", "answer")],
}
COPY_COUNT = 8
MAX_LENGTH = 2048

Batch = tuple[np.ndarray, np.ndarray]  # int64 tokens, and where each document ends


class Documents:
    """A source as two memory-mapped arrays, which is the cheapest random access available to grain."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.tokens = np.asarray(np.load(directory / "tokens.npy", mmap_mode="r"))
        self.offsets = np.load(directory / "offsets.npy").tolist()

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.tokens[self.offsets[index] : self.offsets[index + 1]]

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Documents, (self.directory,)


def create_datamodule(directories: list[Path], tokenizer: Any, **settings: Any) -> Any:
    from framework import MixtureDataModule

    sources = {directory.name: {"path": directory / "text.jsonl", "weight": 1} for directory in directories}
    defaults: dict[str, Any] = {
        "mix_by": "records",
        "max_length": MAX_LENGTH,
        "validation": 0,
        "max_steps": 10**9,
    }
    cache_directory = directories[0].parent / "trimtab"
    return MixtureDataModule(
        sources, tokenizer, layout="packed", cache_dir=cache_directory, **defaults, **settings
    )


def write_corpus(data_directory: Path, corpus: str, cache_directory: Path, tokenizer: Any) -> list[Path]:
    """Writes Trimtab's sequences in each peer's format, and returns one directory per source."""
    import datasets
    import pyarrow as pa
    from litdata.streaming import Cache

    from framework.data.store.tables import read_encoded_tokens

    datasets.disable_progress_bars()
    directories = [cache_directory / corpus / f"{Path(file).name}_{field}" for file, field in CORPORA[corpus]]
    if (done_marker := cache_directory / corpus / "done").exists():
        return directories
    for directory, (file, field) in zip(directories, CORPORA[corpus], strict=True):
        texts = [
            json.loads(line)[field] for line in (data_directory / f"{file}.jsonl").read_bytes().splitlines()
        ]
        lines = (json.dumps({"text": f"{copy} {text}"}) for copy in range(COPY_COUNT) for text in texts)
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "text.jsonl").write_text("\n".join(lines))
    for directory, source in zip(directories, create_datamodule(directories, tokenizer).sources, strict=True):
        sequences = source.train.sequences
        tokens = np.concatenate(read_encoded_tokens([source], np.zeros(len(sequences), int), sequences)) >> 1
        tokens = tokens.astype(np.min_scalar_type(len(tokenizer) - 1))
        offsets = np.append(0, np.cumsum(sequences["length"]))
        np.save(directory / "tokens.npy", tokens)
        np.save(directory / "offsets.npy", offsets)
        table = pa.table({"ids": pa.ListArray.from_arrays(offsets, tokens)})
        datasets.Dataset(table).save_to_disk(directory / "datasets")
        chunks, documents = Cache(str(directory / "litdata"), chunk_bytes="64MB"), Documents(directory)
        for index in range(len(documents)):
            chunks[index] = documents[index]
        chunks.done()
        chunks.merge()
    done_marker.touch()
    return directories


def concatenate_documents(documents: Sequence[np.ndarray]) -> Batch:
    return np.concatenate(documents, dtype=np.int64), np.cumsum([len(ids) for ids in documents])


def concatenate_arrow(table: Any) -> Batch:
    column = table["ids"].combine_chunks()
    return column.flatten().to_numpy().astype(np.int64), column.offsets.to_numpy()[1:]


def concatenate_arrow_to_tensor(table: Any) -> Any:
    """Returns the tokens as a tensor, which leaves a worker through shared memory. An array is pickled."""
    import torch

    tokens, ends = concatenate_arrow(table)
    return torch.from_numpy(tokens), ends


def iterate_datasets_batches(directories: list[Path], batch_size: int, worker_count: int) -> Iterator[Batch]:
    import datasets
    from torch.utils.data import DataLoader

    sources = [datasets.load_from_disk(directory / "datasets") for directory in directories]
    shuffled = [source.shuffle(0, keep_in_memory=True) for source in sources]
    mixed = datasets.interleave_datasets(shuffled, stopping_strategy="all_exhausted").with_format("arrow")
    starts = range(0, len(mixed) - batch_size, batch_size)
    spans = (slice(start, start + batch_size) for _ in count() for start in starts)
    if not worker_count:
        return (concatenate_arrow(mixed[span]) for span in spans)
    return iter(
        DataLoader(
            mixed, None, sampler=spans, num_workers=worker_count, collate_fn=concatenate_arrow_to_tensor
        )
    )


def iterate_litdata_batches(directories: list[Path], batch_size: int, worker_count: int) -> Iterator[Batch]:
    import litdata

    # Decoding entire chunks is the fastest setting, especially with workers.
    sources = [
        litdata.StreamingDataset(str(directory / "litdata"), shuffle=True, batch_decode="all")
        for directory in directories
    ]
    weights = [1 / len(sources)] * len(sources)
    mixed = litdata.CombinedStreamingDataset(
        sources, weights=weights, iterate_over_all=False, exhaustion_policy="repeat"
    )
    if not worker_count:
        documents = iter(mixed)
        return (concatenate_documents(list(islice(documents, batch_size))) for _ in count())
    return iter(
        litdata.StreamingDataLoader(
            mixed, batch_size=batch_size, num_workers=worker_count, collate_fn=concatenate_documents
        )
    )


def iterate_grain_batches(directories: list[Path], batch_size: int, worker_count: int) -> Iterator[Batch]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    sources = [grain.MapDataset.source(Documents(directory)).shuffle(0).repeat() for directory in directories]
    batches = grain.MapDataset.mix(sources).batch(batch_size, batch_fn=concatenate_documents)
    # Grain's advice for data in memory: no reading threads.
    batches = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    return iter(batches.mp_prefetch(grain.MultiprocessingOptions(worker_count)) if worker_count else batches)


def create_streams(directories: list[Path], tokenizer: Any, step_tokens: int) -> dict[str, Iterator[int]]:
    """Returns an iterator per contender that yields the token count of each step that it loads."""

    def iterate_trimtab_steps(*, all_tensors: bool = False, **settings: Any) -> Iterator[int]:
        for step in create_datamodule(
            directories, tokenizer, batch_tokens=step_tokens, **settings
        ).train_dataloader():
            rows = (
                [row.map_tensors(lambda tensor: tensor) for row in step.micro_batches]
                if all_tensors
                else step.micro_batches
            )
            yield sum(row.input_ids.numel() for row in rows)

    one_row = partial(iterate_trimtab_steps, micro_batch_tokens=2 * step_tokens)
    streams = {
        "Trimtab, one row a step, `prefetch=0`": one_row(prefetch=0),
        "Trimtab, one row a step": one_row(),
        "Trimtab, defaults": iterate_trimtab_steps(),
        "Trimtab, one row a step, `prefetch=0`, all tensors": one_row(prefetch=0, all_tensors=True),
        "Trimtab, defaults, all tensors": iterate_trimtab_steps(all_tensors=True),
    }
    # The peers count records, so they get the batch size that gives the same mean token count.
    batch_size = round(step_tokens / np.mean([len(d.tokens) / len(d) for d in map(Documents, directories)]))
    for name, batches in {
        "datasets": iterate_datasets_batches,
        "litdata": iterate_litdata_batches,
        "grain": iterate_grain_batches,
    }.items():
        for worker_count in (0, os.cpu_count() or 1):
            label = f"{name}, {worker_count} workers" if worker_count else name
            streams[label] = (len(tokens) for tokens, _ in batches(directories, batch_size, worker_count))
    return streams


def measure_throughput(steps: Iterator[int], seconds: float) -> float:
    """Reads `steps` for `seconds`, and returns millions of tokens per second."""
    # Drain the batches that were prefetched while other streams were being timed.
    for _ in range(5):
        next(steps)
    start, token_count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        token_count += next(steps)
    return token_count / elapsed / 1e6


def compare_streams(
    streams: dict[str, Iterator[int]], round_count: int, seconds: float
) -> dict[str, list[float]]:
    """Returns each stream's throughput in each round. Streams alternate, after one untimed round."""
    for steps in streams.values():
        measure_throughput(steps, seconds)
    speeds: dict[str, list[float]] = {name: [] for name in streams}
    for _ in range(round_count):
        for name, steps in streams.items():
            speeds[name].append(measure_throughput(steps, seconds))
            if name.endswith("workers"):
                time.sleep(0.3)  # let the workers fill their queues before the next stream is timed
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--corpora", nargs="+", choices=CORPORA, default=list(CORPORA))
    parser.add_argument("--step-tokens", nargs="+", type=int, default=[262_144, 32_768])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.2, help="of each contender's turn")
    parser.add_argument("--default-allocator", action="store_true", help="leave glibc as it is, for all")
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir()) / "trimtab-bench-loading")
    arguments = parser.parse_args()
    # Imported late, because grain's workers import this file.
    from framework.data.store.tokenizer import load_tokenizer

    print_machine_info("numpy", "torch", "datasets", "litdata", "grain")
    if not arguments.default_allocator:
        keep_freed_memory()
    tokenizer, columns = load_tokenizer(arguments.tokenizer), {}
    cache_directory = arguments.cache / arguments.tokenizer.replace("/", "--")
    for corpus in arguments.corpora:
        directories = write_corpus(arguments.data, corpus, cache_directory, tokenizer)
        for directory, documents in zip(directories, map(Documents, directories), strict=True):
            mean_length = len(documents.tokens) / len(documents)
            print(
                f"- {corpus}: {directory.name}, "
                f"{len(documents):,} records of {mean_length:.0f} tokens on average"
            )
        for step_tokens in arguments.step_tokens:
            streams = create_streams(directories, tokenizer, step_tokens)
            columns[f"{corpus}, {step_tokens >> 10}k"] = compare_streams(
                streams, arguments.rounds, arguments.seconds
            )
            names = list(streams)
            streams.clear()  # terminates the worker processes

    trimtab_names = [name for name in names if name.startswith("Trimtab")]
    rows = [
        [name, *(format_median_range(speeds[name], ".1f") for speeds in columns.values())] for name in names
    ]
    for name in trimtab_names:
        ratios = (
            np.median(speeds[name])
            / max(np.median(speeds[peer]) for peer in names if peer not in trimtab_names)
            for speeds in columns.values()
        )
        rows.append([f"{name}, over the fastest peer", *(f"{ratio:.2f}×" for ratio in ratios)])
    print_table([f"M tokens/s: median (range) of {arguments.rounds}", *columns], rows)


if __name__ == "__main__":
    main()

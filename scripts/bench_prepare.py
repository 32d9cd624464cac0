"""Measures data preparation: its speed against `datasets.map`, and its time and memory as data grows.

    python scripts/bench_prepare.py speed DIRECTORY --copies 8
    python scripts/bench_prepare.py scale DIRECTORY --megabytes 2000
    python scripts/bench_prepare.py scale DIRECTORY --megabytes 100 --files 10000

DIRECTORY contains JSON Lines files with a `text` field. `scale` reads /proc, so it needs Linux.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from figures import print_machine_info

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from framework.data.ingest.settings import IngestSettings
from framework.data.store.prepare import prepare_sources
from framework.data.store.tokenizer import load_tokenizer


def read_texts(text_directory: Path) -> list[str]:
    lines = (
        line for file in sorted(text_directory.glob("*.jsonl")) for line in file.read_bytes().splitlines()
    )
    return [json.loads(line)["text"] for line in lines]


def iterate_distinct_lines(texts: list[str]) -> Iterator[bytes]:
    """Yields the texts as JSON lines without end, each with a number that makes it distinct."""
    suffixes = [json.dumps(text, ensure_ascii=False)[1:].encode() for text in texts]
    for index, tail in enumerate(itertools.cycle(suffixes)):
        yield b'{"text": "%d %b}\n' % (index, tail)


def benchmark_speed(arguments: argparse.Namespace, work_directory: Path) -> None:
    """Prints the throughput of `datasets.map` and of Trimtab, and whether their token ids are equal."""
    import datasets

    datasets.disable_progress_bars()
    tokenizer, texts = load_tokenizer(arguments.tokenizer), read_texts(arguments.text_directory)
    file = work_directory / "corpus.jsonl"
    file.write_bytes(b"".join(itertools.islice(iterate_distinct_lines(texts), arguments.copies * len(texts))))
    megabytes = file.stat().st_size / 1e6

    # Loading the file is not counted against `datasets`; reading, hashing and indexing do count for Trimtab.
    dataset = datasets.Dataset.from_json(str(file), cache_dir=str(work_directory / "datasets"))
    baseline_seconds = {}
    for process_count, batch_size in ((None, 1000), (os.cpu_count(), 1000), (os.cpu_count(), 100)):
        start = time.perf_counter()
        mapped = dataset.map(
            lambda batch: tokenizer(batch["text"], return_attention_mask=False, verbose=False),
            batched=True,
            batch_size=batch_size,
            num_proc=process_count,
            remove_columns=["text"],
            load_from_cache_file=False,
        )
        baseline_seconds[process_count, batch_size] = seconds = time.perf_counter() - start
        print(
            f"datasets.map, num_proc={process_count}, batch_size={batch_size}: {megabytes / seconds:.1f} MB/s"
        )

    times = []
    for repeat in range(3):
        settings = IngestSettings(
            file, cache_dir=work_directory / f"cache{repeat}", workers=arguments.workers
        )
        start = time.perf_counter()
        (source,) = prepare_sources(settings, tokenizer)
        times.append(time.perf_counter() - start)
    print("prepare:", ", ".join(f"{megabytes / seconds:.1f}" for seconds in times), "MB/s")

    column = mapped.data["input_ids"].combine_chunks()
    expected = np.insert(column.flatten().to_numpy(), column.offsets.to_numpy()[1:], tokenizer.eos_token_id)
    identical = np.array_equal(source.map_encoded_tokens(0) >> 1, expected)
    ratio = min(baseline_seconds.values()) / float(np.median(times))
    print(f"{megabytes:.0f} MB: {ratio:.1f}x the best baseline (median of 3); identical ids: {identical}")


def read_resident_megabytes(pid: int) -> float:
    """Returns the resident memory of process `pid` and its descendants."""
    with suppress(OSError):
        own_megabytes = (
            int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
        )
        child_lists = (task.read_text() for task in Path(f"/proc/{pid}/task").glob("*/children"))
        return own_megabytes + sum(
            read_resident_megabytes(int(child)) for children in child_lists for child in children.split()
        )
    return 0.0


def measure_preparation(settings: IngestSettings, tokenizer_name: str) -> dict[str, Any]:
    """Returns the seconds with a cold and with a warm cache, and the peak memory increase in MB."""
    tokenizer = load_tokenizer(tokenizer_name)
    samples, done = [read_resident_megabytes(os.getpid())], threading.Event()

    def sample_memory() -> None:
        while not done.wait(0.05):
            samples.append(read_resident_megabytes(os.getpid()))

    threading.Thread(target=sample_memory, daemon=True).start()
    times = []
    for _ in ("cold", "warm"):
        start = time.perf_counter()
        prepare_sources(settings, tokenizer)
        times.append(time.perf_counter() - start)
    done.set()
    return {"cold": times[0], "warm": times[1], "memory": max(samples) - samples[0]}


def benchmark_scale(arguments: argparse.Namespace, work_directory: Path) -> None:
    """Prints the time and memory to prepare a tenth of the corpus, and then all of it."""
    texts = read_texts(arguments.text_directory)
    for fraction in (0.1, 1):
        file_count, target_bytes = (
            max(round(arguments.files * fraction), 1),
            arguments.megabytes * fraction * 1e6,
        )
        corpus, lines = work_directory / "run" / "corpus", iterate_distinct_lines(texts)
        corpus.mkdir(parents=True)
        written_bytes = 0
        for index in range(file_count):
            with (corpus / f"part-{index:05}.jsonl").open("wb") as file:
                while not file.tell() or written_bytes < target_bytes * (index + 1) / file_count:
                    written_bytes += file.write(next(lines))
        settings = IngestSettings(
            corpus, cache_dir=work_directory / "run" / "cache", workers=arguments.workers
        )
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            result = pool.submit(measure_preparation, settings, arguments.tokenizer).result()
        print(
            f"{written_bytes / 1e6:.0f} MB in {file_count} files: "
            f"cold {result['cold']:.1f} s, warm {result['warm']:.2f} s, "
            f"peak {result['memory']:.0f} MB above the imports, workers included"
        )
        shutil.rmtree(work_directory / "run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=["speed", "scale"])
    parser.add_argument("text_directory", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--copies", type=int, default=1, help="speed: passes over the directory's texts")
    parser.add_argument("--megabytes", type=float, default=2000, help="scale: size of the larger corpus")
    parser.add_argument("--files", type=int, default=1, help="scale: files of the larger corpus")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    print_machine_info("datasets", "tokenizers")
    with tempfile.TemporaryDirectory() as work_directory:
        {"speed": benchmark_speed, "scale": benchmark_scale}[arguments.benchmark](
            arguments, Path(work_directory)
        )


if __name__ == "__main__":
    main()

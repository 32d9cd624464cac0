#!/bin/sh
# Prints every table of docs/performance.md. Run nothing else meanwhile. With a GPU, training runs on it.
# Usage: scripts/benchmark.sh DATA, after `make test` has set up .venv.
set -eu
data=$(cd "$1" && pwd)
cd "$(dirname "$0")/.."
sh scripts/peers.sh
for name in training value time_to_loss overhead planning; do
    .venv/bin/python "scripts/bench_$name.py" "$data"
done
.venv-peers/bin/python scripts/bench_loading.py "$data"
.venv/bin/python scripts/bench_prepare.py speed "$data/text"
.venv/bin/python scripts/bench_prepare.py scale "$data/text" --megabytes 2000
.venv/bin/python scripts/bench_prepare.py scale "$data/text" --megabytes 100 --files 10000

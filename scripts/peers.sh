#!/bin/sh
# Creates .venv-peers: the benchmarks' peers on top of .venv, so that both sides run the same torch and NumPy.
set -eu
cd "$(dirname "$0")/.."
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
# pip also comes from .venv, through project.pth.
.venv/bin/python -m venv --clear --without-pip .venv-peers
.venv/bin/python -c "$packages" > "$(.venv-peers/bin/python -c "$packages")/project.pth"
.venv-peers/bin/python -m pip install --quiet --no-deps --requirement scripts/peers.txt

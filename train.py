"""Runs `trimtab train` from a checkout."""

import sys

from framework.app.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])

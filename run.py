"""Train from a checkout: `python run.py ARGS` is the same as `cois train ARGS`."""

import sys

from cois_lightning.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))

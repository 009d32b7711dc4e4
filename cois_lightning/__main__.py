"""Run the `cois` command as `python -m cois_lightning`."""

from cois_lightning.cli import main

if __name__ == "__main__":
    raise SystemExit(main())

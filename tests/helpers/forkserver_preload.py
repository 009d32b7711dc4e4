"""Importing this module does once, in the fork server, the setup that each child would repeat."""

import gc
from importlib import import_module

import pytest

from cois_lightning.launch.process_setup import configure_memory_management

PRELOADED_MODULES = (
    "cois_lightning.cli",
    "cois_lightning.launch.job",
    "cois_lightning.launch.hydra_main",
    "albumentations",
    "wandb",
)


def preload_training():
    """Import the modules of a training run, and parse the source that its code digests cover."""
    configure_memory_management()
    for module_name in PRELOADED_MODULES:
        import_module(module_name)

    from cois_lightning.cache.code_digest import compute_code_digest
    from cois_lightning.data.duplicates.grouping import group_duplicates
    from cois_lightning.data.image_io import decode_views
    from cois_lightning.runs.provenance import compute_run_code_digest
    from cois_lightning.training.identity import CODE_DIGEST_ROOTS
    from tests.helpers.memoization import install_memoization

    compute_code_digest(group_duplicates, decode_views)
    compute_run_code_digest(CODE_DIGEST_ROOTS, {})
    install_memoization(pytest.MonkeyPatch())
    gc.freeze()  # a collection in a child would copy every memory page of the server


preload_training()

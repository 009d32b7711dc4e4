"""Every attribute of a frozen module is in its cache key, or the module is rejected."""

import dataclasses
import enum
import os
import re
import subprocess
import sys
import threading
from collections import OrderedDict, defaultdict, deque, namedtuple
from functools import cache, cached_property, partial
from operator import itemgetter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from cois_lightning import load
from cois_lightning.cache.feature_graph import compute_cache_key, compute_module_digest
from cois_lightning.cache.store import FeatureStore
from cois_lightning.data.image_io import decode_views, inspect_image
from cois_lightning.errors import UserError
from cois_lightning.features import Feature, Pixels
from cois_lightning.models.detectors.coco import CocoFasterRCNN
from cois_lightning.models.encoders.timm_backbone import TimmBackbone
from cois_lightning.models.weights import Weights
from cois_lightning.runtime.hardware import Hardware
from tests.helpers.images import make_photo
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.training import train_run

Reduction = enum.Enum("Reduction", "MEAN MAX")
Point = namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Options:
    """An attribute value that is a dataclass."""

    scale: float


class SlottedOptions:
    """An attribute value without a `__dict__`."""

    __slots__ = ("scale",)

    def __init__(self, scale):
        self.scale = scale

    def apply(self, values):
        return self.scale * values


class TransientOptions:
    """An attribute value whose state is omitted from its pickle."""

    def __init__(self, scale):
        self.scale = scale

    def __getstate__(self):
        return {}


class Holder(nn.Module):
    """A module whose attribute `name` is `value`."""

    def __init__(self, value, name="value"):
        super().__init__()
        setattr(self, name, value)


class LazyHolder(nn.Module):
    """A module whose attributes change in its first forward pass."""

    cache_key_exclude = ("call_count",)

    def __init__(self):
        super().__init__()
        self.call_count = 0

    @cached_property
    def table(self):
        return torch.arange(3)

    def forward(self):
        self.call_count += 1
        return self.table


class Reducer(nn.Module):
    """A module that applies a privately stored function to each image's pixels."""

    def __init__(self, reduce):
        super().__init__()
        self._reduce = reduce

    def forward(self, pixels):
        return self._reduce(pixels.float().flatten(1))


def make_closure(scale):
    """Return a function that captures `scale`."""
    return lambda values: scale * values


def make_local_module(scale):
    """Return an instance of a local class that captures `scale`."""

    class Scaled(nn.Module):
        def forward(self, values):
            return scale * values

    return Scaled()


def make_cycle(scale):
    """Return an object that holds `scale` and a reference to itself."""
    options = SimpleNamespace(scale=scale)
    options.parent = [options]
    return options


def make_buffered_module(scale):
    """Return a module with `scale` in a non-persistent buffer."""
    module = nn.Module()
    module.register_buffer("scale", torch.tensor(scale), persistent=False)
    return module


def make_hooked_module(scale):
    """Return a module whose forward hook captures `scale`."""
    module = nn.Identity()
    module.register_forward_hook(lambda _module, _inputs, output: scale * output)
    return module


@cache
def scale_by_two(values):
    """Return twice `values`."""
    return 2 * values


@cache
def scale_by_three(values):
    """Return three times `values`."""
    return 3 * values


# Each factory returns equal values for equal indices, and different values for 0 and 1.
FACTORIES = {
    "path": lambda index: Path(f"table{index}.npy"),
    "enum": lambda index: list(Reduction)[index],
    "set": lambda index: {"red", "green", "blue", str(index)},
    "nested": lambda index: {"a": [(frozenset({Path(str(index)), Reduction.MAX}),)]},
    "dict order": lambda index: dict([("a", 1), ("b", 2)][:: 1 - 2 * index]),
    "dict key": lambda index: {[1, "1"][index]: 0},
    "ordered dict": lambda index: OrderedDict(a=index),
    "default dict": lambda index: defaultdict([int, float][index]),
    "deque": lambda index: deque([index]),
    "named tuple": lambda index: Point(0, index),
    "bytes": lambda index: bytes([index]),
    "range": lambda index: range(index + 1),
    "slice": lambda index: slice(index),
    "regex": lambda index: re.compile("ab"[index]),
    "large array": lambda index: np.eye(100) + index * (np.arange(10_000) == 5001).reshape(100, -1),
    "array shape": lambda index: np.zeros([(2, 3), (3, 2)][index]),
    "object array": lambda index: np.array([{"a", "b", index}], object),
    "numpy scalar": lambda index: np.float32(index),
    "generator state": lambda index: np.random.default_rng(index),
    "tensor": lambda index: torch.full((2,), index),
    "sparse tensor": lambda index: torch.full((2,), index).to_sparse(),
    "dtype": lambda index: [torch.float16, torch.bfloat16][index],
    "dataclass": Options,
    "slots": SlottedOptions,
    "unpickled attribute": TransientOptions,
    "cycle": make_cycle,
    "class": lambda index: [nn.ReLU, nn.GELU][index],
    "built-in function": lambda index: [torch.amax, torch.amin][index],
    "library function": lambda index: [nn.functional.relu, nn.functional.silu][index],
    "method descriptor": lambda index: [torch.Tensor.exp, torch.Tensor.log][index],
    "ufunc": lambda index: [np.sin, np.cos][index],
    "memoized function": lambda index: [scale_by_two, scale_by_three][index],
    "item getter": itemgetter,
    "lambda": lambda index: [lambda x: x + 1, lambda x: x - 1][index],
    "default argument": lambda index: lambda x, shift=index: x + shift,
    "closure": make_closure,
    "partial": lambda index: partial(torch.mean, dim=index),
    "bound method": lambda index: SlottedOptions(index).apply,
    "imported module": lambda index: [np, torch][index],
    "local class": make_local_module,
    "non-persistent buffer": make_buffered_module,
    "forward hook": make_hooked_module,
    "submodule name": lambda index: nn.ModuleDict({"ab"[index]: nn.ReLU()}),
    "module in a list": lambda index: [nn.LeakyReLU(index)],
}


def compute_all_digests():
    """Return the digest of a module that holds each factory's first value."""
    return [compute_module_digest(Holder(factory(0))) for factory in FACTORIES.values()]


@pytest.mark.parametrize("name", ["value", "_value"])
@pytest.mark.parametrize("kind", FACTORIES)
def test_different_attribute_values_give_different_keys(kind, name):
    first = Holder(FACTORIES[kind](0), name)
    second = Holder(FACTORIES[kind](1), name)
    assert compute_module_digest(first) != compute_module_digest(second)


@pytest.mark.slow
def test_keys_are_equal_across_processes_and_hash_seeds():
    script = f"from {__name__} import compute_all_digests; print(*compute_all_digests())"
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": str(REPOSITORY_ROOT)}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    actual = dict(zip(FACTORIES, output.split(), strict=True))
    expected = dict(zip(FACTORIES, compute_all_digests(), strict=True))
    assert actual == expected


def test_features_are_computed_per_value_of_private_callable(tmp_path):
    make_photo(0).save(tmp_path / "image.png")
    files = [inspect_image(tmp_path / "image.png")]
    store = FeatureStore(Hardware.choose("cpu", 32), decode_views)
    pixels = decode_views(files[0], [Pixels(8)])[0].numpy()
    for reduce, expected in ((torch.amax, pixels.max()), (torch.amin, pixels.min())):
        feature = Feature("reduced", Reducer(partial(reduce, dim=1)), (Pixels(8),))
        store.populate_cache([feature], store.find_uncached_images([feature], files))
        assert store.get_directory(feature).read(files).item() == expected


def test_editing_file_of_path_attribute_changes_key(tmp_path):
    path = tmp_path / "table.txt"
    path.write_text("1")
    original = compute_module_digest(Holder(path))
    path.write_text("2")
    assert compute_module_digest(Holder(path)) != original


def test_error_names_attribute_with_unreadable_state():
    module = nn.Sequential(Holder({"rows": (row for row in ())}, "_reader"))
    with pytest.raises(UserError, match=r"Sequential\.0\._reader, of type generator"):
        compute_module_digest(module)


def test_locks_give_equal_keys():
    first = Holder(threading.Lock())
    second = Holder(threading.Lock())
    assert compute_module_digest(first) == compute_module_digest(second)


@pytest.mark.parametrize(
    ("make_module", "inputs"),
    [
        (LazyHolder, []),
        (partial(nn.LSTM, 2, 2), [torch.ones(1, 2)]),
        (partial(Holder, partial(nn.LayerNorm, eps=1e-6)), None),
        (
            partial(TimmBackbone, "resnet18.a1_in1k", "random", size=32),
            [torch.ones(1, 3, 32, 32).byte()],
        ),
        (partial(CocoFasterRCNN, "random", 32), [torch.ones(1, 4, 32, 32).byte()]),
    ],
    ids=["cached property", "lstm", "partial", "timm", "faster r-cnn"],
)
def test_lazily_initialized_state_keeps_key(make_module, inputs):
    module = make_module()
    original = compute_module_digest(module)
    if inputs is not None:
        with torch.no_grad():
            module.eval()(*inputs)
    assert compute_module_digest(module) == original


def test_pinning_revision_of_pretrained_weights_keeps_key(monkeypatch):
    monkeypatch.setattr(Weights, "digest", "0" * 64)
    unpinned = CocoFasterRCNN("owner/name", 32)
    pinned = CocoFasterRCNN("owner/name@abc", 32)
    assert compute_module_digest(unpinned) == compute_module_digest(pinned)


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param([], id="demo", marks=pytest.mark.slow),
        pytest.param(["detector=weak"], id="weak detector", marks=pytest.mark.slow),
        pytest.param(["model=probe"], id="probe"),
    ],
)
def test_prediction_uses_same_keys_as_training(overrides, tmp_path, monkeypatch):
    monkeypatch.setenv("COIS_CACHE", str(tmp_path / "cache"))
    run = train_run(tmp_path / "run", *overrides)
    predictor = load(run.directory, "cpu")
    store = FeatureStore(predictor.hardware, decode_views)
    sources = list(predictor.model.get_inference_sources().values())
    assert all(store.get_directory(source).path.is_dir() for source in sources)
    original_keys = list(map(compute_cache_key, sources))
    predictor.predict([make_photo(0)])
    sources = predictor.model.get_inference_sources().values()
    assert list(map(compute_cache_key, sources)) == original_keys

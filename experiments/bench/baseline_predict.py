"""Predict with transformers: `python -m experiments.bench.baseline_predict MODE MODEL PATH`.

MODE is `pipeline` or `encoder`. PATH is an image, or a directory of JPEG files.
"""

import os
import sys
import time
from pathlib import Path

import torch

HAS_GPU = torch.cuda.is_available()
BATCH_SIZE = 64 if HAS_GPU else 8
# On two cores, a loader worker costs the encoder's threads more time than it saves.
_CORES_PER_WORKER = 1 if HAS_GPU else 4
_MAX_WORKER_COUNT = 16


def run_pipeline(model_name: str, dtype: torch.dtype, image_paths: list[str]) -> None:
    """Classify images with a transformers pipeline, and print each top label and its score.

    Args:
        model_name: A Hugging Face model ID or a local model directory.
        dtype: The precision of the weights.
        image_paths: The image files.
    """
    import transformers

    pipeline = transformers.pipeline("image-classification", model_name, dtype=dtype)
    core_count = os.cpu_count() or 1
    batch_count = len(image_paths) // BATCH_SIZE
    worker_count = min(core_count // _CORES_PER_WORKER, _MAX_WORKER_COUNT, batch_count)
    results = pipeline(image_paths, batch_size=BATCH_SIZE, num_workers=worker_count)
    for image_path, predictions in zip(image_paths, results, strict=True):
        print(image_path, predictions[0]["label"], predictions[0]["score"])


@torch.inference_mode()
def measure_encoder(model_name: str, dtype: torch.dtype, image_paths: list[str]) -> None:
    """Print the seconds that the forward passes take on tensors that are already on the device.

    Args:
        model_name: A Hugging Face model ID or a local model directory.
        dtype: The precision of the weights.
        image_paths: The image files, which only determine the number of batches.
    """
    from transformers import SiglipForImageClassification

    device = "cuda" if HAS_GPU else "cpu"
    model = SiglipForImageClassification.from_pretrained(model_name, dtype=dtype).to(device)
    pixels = torch.randn(BATCH_SIZE, 3, 224, 224, dtype=dtype, device=device)
    model(pixels).logits.cpu()  # warm-up
    start_time = time.perf_counter()
    logits = [model(pixels).logits for _ in range(0, len(image_paths), BATCH_SIZE)]
    torch.cat(logits).cpu()  # synchronizes with the device
    print(time.perf_counter() - start_time)


def main() -> None:
    """Run the mode that the command line names, in bfloat16 if the hardware supports it."""
    mode, model_name, input_path = sys.argv[1:]
    supports_bf16 = HAS_GPU or torch.cpu._is_avx512_bf16_supported()
    dtype = torch.bfloat16 if supports_bf16 else torch.float32
    image_paths = sorted(map(str, Path(input_path).rglob("*.jpg"))) or [input_path]
    modes = {"pipeline": run_pipeline, "encoder": measure_encoder}
    modes[mode](model_name, dtype, image_paths)


if __name__ == "__main__":
    main()

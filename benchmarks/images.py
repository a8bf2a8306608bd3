"""Images a second through decode, crop, flip and normalize: `python -m benchmarks.images [MINDSPORE_PYTHON]`.

The argument is an interpreter that has MindSpore, which then takes turns with autopar on the same files.
"""

import importlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

COUNT, BATCH, PASSES = 512, 32, 2


def write_folder(root: Path) -> None:
    """JPEG files of ImageNet's usual size, 500 by 375."""
    random = np.random.default_rng(0)
    for number in range(COUNT):
        (folder := root / str(number % 8)).mkdir(exist_ok=True)
        coarse = Image.fromarray(random.integers(0, 256, (60, 80, 3), np.uint8))
        coarse.resize((500, 375), Image.Resampling.BICUBIC).save(folder / f"{number}.jpg", quality=90)


def rate(ds: Any, root: str, workers: int) -> float:
    vision = ds.vision
    operations = [
        vision.RandomCropDecodeResize(224),
        vision.RandomHorizontalFlip(),
        vision.Normalize([124, 116, 104], [58, 57, 57]),
        vision.HWC2CHW(),
    ]
    data = ds.ImageFolderDataset(root, num_parallel_workers=1)
    data = data.map(operations, "image", num_parallel_workers=workers).batch(BATCH)
    times = []
    for _ in range(PASSES):
        start = time.perf_counter()
        for _ in data.create_tuple_iterator(num_epochs=1, output_numpy=True):
            pass
        times.append(time.perf_counter() - start)
    return COUNT / min(times)


def main(arguments: list[str]) -> None:
    if len(arguments) == 2:
        package, root = arguments
        ds = importlib.import_module(f"{package}.dataset")
        print(f"{package:10}", *(f"{workers} workers: {rate(ds, root, workers):5.0f} " for workers in (1, 2)))
        return
    with tempfile.TemporaryDirectory() as root:
        write_folder(Path(root))
        for package, python in zip(("autopar", "mindspore"), (sys.executable, *arguments), strict=False):
            subprocess.run([python, __file__, package, root], check=True)


if __name__ == "__main__":
    main(sys.argv[1:])

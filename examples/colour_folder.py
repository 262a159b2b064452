"""Trains on a directory of colour images, with a subdirectory for each class, and samples each class.

It first writes its own directory of discs and squares. For your images, the commands are:

    python -m bsdegen_fast.train --data photos --image-size 40 --conditional --out runs/photos
    python -m bsdegen_fast.sample runs/photos --label cats
"""

import random
from pathlib import Path

from PIL import Image, ImageDraw
from torch import Tensor
from torchvision.utils import save_image

from bsdegen_fast import load
from bsdegen_fast.data import DataSettings
from bsdegen_fast.training import PRESETS, train


def draw_image(class_name: str, rng: random.Random) -> Image.Image:
    """Draws a red-to-yellow disc or a blue-to-cyan square on a light background, in an image of random size."""
    image_side = rng.randint(60, 90)
    gray = rng.randint(180, 255)
    image = Image.new("RGB", (image_side, image_side), (gray, gray, gray))
    shape_side = image_side * rng.uniform(0.4, 0.7)
    left = rng.uniform(0, image_side - shape_side)
    top = rng.uniform(0, image_side - shape_side)
    box = (left, top, left + shape_side, top + shape_side)
    green = rng.randint(0, 200)
    if class_name == "discs":
        ImageDraw.Draw(image).ellipse(box, (230, green, 30))
    else:
        ImageDraw.Draw(image).rectangle(box, (30, green, 230))
    return image


def write_dataset(data_directory: Path, image_count: int) -> None:
    rng = random.Random(0)
    for index in range(image_count):
        class_name = "discs" if index % 2 == 1 else "squares"
        class_directory = data_directory / class_name
        class_directory.mkdir(parents=True, exist_ok=True)
        draw_image(class_name, rng).save(class_directory / f"{index}.jpg")


def train_and_sample(
    data_directory: Path, run_directory: Path, image_size: int = 40, steps: int = 1500
) -> dict[str, Tensor]:
    """Returns 32 samples of each class, by name."""
    data = DataSettings(str(data_directory), image_size=image_size)
    train(PRESETS["quick"].changed(data=data, conditional=True, steps=steps), run_directory)
    model = load(run_directory)
    return {name: model.sample(32, seed=0, labels=name) for name in model.config.class_names}


def main() -> None:
    data_directory = Path("runs/shapes-data")
    run_directory = Path("runs/shapes")
    write_dataset(data_directory, 2000)
    for class_name, samples in train_and_sample(data_directory, run_directory).items():
        path = run_directory / f"{class_name}.png"
        save_image(samples, path)
        print(f"Wrote {path}")


if __name__ == "__main__":
    main()

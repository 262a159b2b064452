"""Reads the data sets that `--data` accepts by name. torchvision is imported lazily, since that takes seconds."""

import os
import shutil
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from .dataset import DatasetContents
from .download import download_file, lock_download_directory
from .errors import DataError, NoTestSplitError, wrap_read_errors
from .idx import read_idx_array
from .labels import attach_labels
from .settings import DataSettings, Split

DATASET_TITLES = {
    "fashion-mnist": "FashionMNIST",
    "mnist": "MNIST",
    "cifar-10": "CIFAR-10",
    "sample": "The packaged sample of FashionMNIST",
}
SYSTEM_DATASET_ROOT = Path("/usr/share/datasets")  # where Debian's dataset-fashion-mnist installs
_SAMPLE_PATH = Path(__file__).with_name("fashion_mnist_sample.npz")
_MNIST_CLASS_NAMES = tuple("0123456789")
_FASHION_CLASS_NAMES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)


def read_named_dataset(name: str, settings: DataSettings, split: Split) -> DatasetContents:
    """Reads the images as uint8 (count, C, H, W). Downloads them if they are not on disk."""
    if name == "sample":
        return _read_packaged_sample(split)
    root = Path(settings.download_dir or user_cache_path("bsdegen-fast") / "data").expanduser()
    if name == "cifar-10":
        return _read_cifar(root, split)
    return _read_mnist(name, root, split)


def _read_packaged_sample(split: Split) -> DatasetContents:
    if split == "test":
        raise NoTestSplitError("sample: has no test split; --data fashion-mnist has one")
    with wrap_read_errors(_SAMPLE_PATH), np.load(_SAMPLE_PATH) as arrays:
        return DatasetContents(arrays["images"][:, None], arrays["labels"], _FASHION_CLASS_NAMES)


def _read_mnist(name: str, root: Path, split: Split) -> DatasetContents:
    prefix = "train" if split == "train" else "t10k"
    stems = (f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte")
    download_directory = root / DATASET_TITLES[name] / "raw"  # torchvision's layout
    paths = _find_mnist_files(stems, [download_directory, SYSTEM_DATASET_ROOT / name])
    image_path, label_path = paths or _download_mnist_files(name, stems, download_directory)
    class_names = _MNIST_CLASS_NAMES if name == "mnist" else _FASHION_CLASS_NAMES
    contents = DatasetContents(read_idx_array(image_path)[:, None], class_names=class_names)
    return attach_labels(contents, read_idx_array(label_path), label_path)


def _find_mnist_files(stems: tuple[str, ...], directories: list[Path]) -> list[Path] | None:
    for directory in directories:
        for suffix in ("", ".gz"):
            paths = [directory / f"{stem}{suffix}" for stem in stems]
            if all(map(os.path.isfile, paths)):
                return paths
    return None


def _download_mnist_files(name: str, stems: tuple[str, ...], directory: Path) -> list[Path]:
    import torchvision

    dataset_class = getattr(torchvision.datasets, DATASET_TITLES[name])
    checksums = dict(dataset_class.resources)
    paths = [directory / f"{stem}.gz" for stem in stems]
    with lock_download_directory(directory):
        for path in paths:
            urls = [mirror + path.name for mirror in dataset_class.mirrors]
            download_file(urls, checksums[path.name], path)
    return paths


def _read_cifar(root: Path, split: Split) -> DatasetContents:
    from torchvision.datasets import CIFAR10

    batch_directory = root / CIFAR10.base_folder
    if not os.path.exists(batch_directory):
        _download_cifar(root, batch_directory)
    try:
        cifar = CIFAR10(root, train=split == "train")  # verifies each file's checksum before unpickling it
    except (RuntimeError, OSError) as error:
        raise DataError(
            f"{batch_directory}: a file in it is missing or corrupt; remove the directory to download it again"
        ) from error
    images = cifar.data.transpose(0, 3, 1, 2)
    return DatasetContents(images, np.array(cifar.targets), tuple(cifar.classes))


def _download_cifar(root: Path, batch_directory: Path) -> None:
    from torchvision.datasets import CIFAR10
    from torchvision.datasets.utils import extract_archive

    archive_path = root / CIFAR10.filename
    staging_directory = root / ".unpacking"
    with lock_download_directory(root):
        if batch_directory.exists():  # another rank extracted it while this one waited for the lock
            return
        download_file([CIFAR10.url], CIFAR10.tgz_md5, archive_path)
        shutil.rmtree(staging_directory, ignore_errors=True)
        extract_archive(archive_path, staging_directory)
        (staging_directory / batch_directory.name).rename(batch_directory)
        staging_directory.rmdir()

"""What the pretrained networks of the metrics share: downloading, batching, and the cache of features."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from platformdirs import user_cache_path
from torch import Tensor, nn
from tqdm import tqdm

from ..backends.allocator import keep_freed_memory
from ..files import write_atomically

_GPU_BATCH_SIZE = 128  # heuristic
_CACHE_BLOCK_ROWS = 512  # heuristic: an interruption loses a minute or two on one core
_WEIGHTS_DIGEST_LENGTH = 12  # hexadecimal digits
_IMAGES_DIGEST_LENGTH = 16


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """By default cuDNN rounds a float32 convolution's operands to 10 bits."""
    with torch.backends.flags(fp32_precision="ieee"):  # unlike an assignment, this leaves inherited settings inherited
        convolution_flags = torch.backends.cudnn.conv  # type: ignore[attr-defined]
        previous_precision = convolution_flags.fp32_precision
        if previous_precision == "ieee":
            yield
            return
        is_inherited = previous_precision == torch.backends.cudnn.fp32_precision
        convolution_flags.fp32_precision = "ieee"
        try:
            yield
        finally:
            convolution_flags.fp32_precision = "none" if is_inherited else previous_precision


def download_weights(repository: str, advice: str) -> Path:
    """Returns the cached model.safetensors of a Hugging Face repository. Raises an OSError that gives `advice`."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # the client's errors share no base class
        cause = " ".join(str(error).split())
        raise OSError(f"cannot download the weights {repository}: {advice}. The cause: {cause}") from error


class FeatureNetwork:
    """A frozen network that maps gray or RGB images, uint8 or in [0, 1], to one vector each.

    Attributes:
        name: identifies the weights and the dtype in a report.
    """

    def __init__(
        self,
        network: nn.Module,
        weights_name: str,
        weights_path: Path,
        *,
        device: torch.device,
        dtype: torch.dtype,
        cpu_batch_size: int,
        quiet: bool,
    ) -> None:
        self._network = network.eval().to(device, dtype)
        self._device = device
        self._dtype = dtype
        self._batch_size = cpu_batch_size if device.type == "cpu" else _GPU_BATCH_SIZE
        self._quiet = quiet

        with weights_path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:_WEIGHTS_DIGEST_LENGTH]
        dtype_name = str(dtype).removeprefix("torch.")
        self.name = f"{weights_name} (sha256 {digest}, run in {dtype_name})"
        self._cache_prefix = f"{digest}-{dtype_name}"
        keep_freed_memory()

    def __call__(self, images: Tensor, title: str = "images") -> Tensor:
        """Returns (count, d) features in float32. `title` labels the progress bar."""
        with self._open_progress_bar(images, title) as progress:
            return self._extract(images, progress)

    def extract_cached(self, images: Tensor, title: str) -> Tensor:
        """Like a call, but caches blocks of features, which sets that start with the same images share."""
        with self._open_progress_bar(images, title) as progress:
            return torch.cat([self._extract_block(block, progress) for block in images.split(_CACHE_BLOCK_ROWS)])

    def _preprocess(self, images: Tensor) -> Tensor:
        """Returns the network's input for a batch of images on its device."""
        raise NotImplementedError

    def _open_progress_bar(self, images: Tensor, title: str) -> tqdm:
        return tqdm(total=len(images), desc=title, unit="image", mininterval=1, delay=1, disable=self._quiet)

    @torch.no_grad()
    @_disable_tf32()
    def _extract(self, images: Tensor, progress: tqdm) -> Tensor:
        # One output is allocated early, since a list of small results would fragment the heap.
        features = torch.empty(0)
        for start in range(0, len(images), self._batch_size):
            batch = images[start : start + self._batch_size]
            batch_features = self._network(self._preprocess(batch.to(self._device)))
            if start == 0:
                features = batch_features.new_empty(len(images), batch_features.shape[1], dtype=torch.float32)
            features[start : start + len(batch)] = batch_features
            progress.update(len(batch))
        return features

    def _extract_block(self, images: Tensor, progress: tqdm) -> Tensor:
        path = self._build_cache_path(images)
        with suppress(OSError, ValueError, EOFError):  # the file is missing or corrupt
            features = torch.from_numpy(np.load(path))
            progress.update(len(images))
            return features.to(self._device)
        features = self._extract(images, progress)
        with suppress(OSError), write_atomically(path) as file:  # the cache may be read-only
            np.save(file, features.cpu().numpy())
        return features

    def _build_cache_path(self, images: Tensor) -> Path:
        images_hash = hashlib.sha256(f"{images.dtype}{tuple(images.shape)}".encode())
        images_hash.update(images.cpu().contiguous().numpy().data)
        digest = images_hash.hexdigest()[:_IMAGES_DIGEST_LENGTH]
        return user_cache_path("bsdegen-fast") / "features" / f"{self._cache_prefix}-{digest}.npy"

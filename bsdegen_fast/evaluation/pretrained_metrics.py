"""The metrics of images in the features of pretrained networks: Inception v3 and DINOv2."""

import json
import re
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from ..backends import Backend
from .dinov2 import DINOv2
from .distances import compute_frechet_distance, compute_kernel_distance
from .feature_network import FeatureNetwork
from .neighbours import FeatureManifold, compute_precision_recall
from .report import REAL_COLUMN, Report
from .rows import build_fixed_permutation

# The distance is unbiased, so the count affects only its variance.
_MAX_DINOV2_IMAGES = 2048  # heuristic

# Any size or weights of a family count as that network, since their features are alike.
_INCEPTION_PATTERN = re.compile(r"inception[-_ ]?v?3", re.IGNORECASE)
_DINOV2_PATTERN = re.compile(r"dino[-_ ]?v2", re.IGNORECASE)


class PretrainedMetrics:
    """Loads the networks, and notes in `report` which are used. Data other than images uses none."""

    def __init__(
        self,
        report: Report,
        *,
        is_image: bool,
        inception: bool,
        dinov2: bool | None,
        weights: Path | None,
        feature_extractor: str | None,
        device: torch.device,
        backend: Backend,
        quiet: bool,
    ) -> None:
        self._report = report
        self._feature_extractor = feature_extractor
        self._backend = backend
        self._inception: FeatureNetwork | None = None
        self._dinov2: FeatureNetwork | None = None
        if not is_image:
            return

        if inception and self._check_independence("Inception v3", _INCEPTION_PATTERN):
            from .inception import Inception  # torchvision takes seconds to import

            self._inception = Inception(weights, device, quiet, backend)
            suffix = ", the standard FID weights" if self._inception.is_standard else ""
            report.notes.append(f"Inception v3: {self._inception.name}{suffix}")

        uses_dinov2 = inception if dinov2 is None else dinov2
        if uses_dinov2 and self._check_independence("DINOv2", _DINOV2_PATTERN):
            try:
                self._dinov2 = DINOv2(device, quiet)
                report.notes.append(
                    f"DINOv2: {self._dinov2.name}, on at most {_MAX_DINOV2_IMAGES:,} images of each set"
                )
            except (ModuleNotFoundError, OSError) as error:
                if dinov2:
                    raise ValueError(str(error)) from error
                report.notes.append(f"No DINOv2 distance, since {error}")

    def add_metrics(self, image_sets: dict[str, Tensor], reference: Tensor) -> None:
        """`image_sets` maps each column of the report to its images."""
        if self._inception is not None:
            self._add_inception_metrics(self._inception, image_sets, reference)
        if self._dinov2 is not None:
            self._add_dinov2_distance(self._dinov2, image_sets, reference)

    def _check_independence(self, network_name: str, pattern: re.Pattern[str]) -> bool:
        """Returns False, and notes why, if the model was trained on the network that `pattern` matches."""
        if self._feature_extractor is None or not pattern.search(read_architecture_name(self._feature_extractor)):
            return True
        self._report.notes.append(
            f"No {network_name} metrics, since the model was trained on {self._feature_extractor}, "
            "whose features would overrate it"
        )
        return False

    def _add_inception_metrics(self, network: FeatureNetwork, image_sets: dict[str, Tensor], reference: Tensor) -> None:
        report = self._report
        reference_features = network.extract_cached(reference, "Inception v3, reference")
        reference_manifold = FeatureManifold(reference_features, self._backend)
        for column, images in image_sets.items():
            features = _extract_features(network, "Inception v3", column, images)
            report.add("FID", column, compute_frechet_distance(features, reference_features))
            kernel_distance = compute_kernel_distance(features, reference_features, self._backend)
            report.add("KID x 1000", column, 1000 * kernel_distance)
            precision, recall = compute_precision_recall(FeatureManifold(features, self._backend), reference_manifold)
            report.add("precision", column, precision)
            report.add("recall", column, recall)

    def _add_dinov2_distance(self, network: FeatureNetwork, image_sets: dict[str, Tensor], reference: Tensor) -> None:
        reference_features = network.extract_cached(_limit_dinov2_images(reference), "DINOv2, reference")
        for column, images in image_sets.items():
            features = _extract_features(network, "DINOv2", column, _limit_dinov2_images(images))
            distance = compute_kernel_distance(features, reference_features, self._backend)
            self._report.add("DINOv2 distance", column, distance)


def read_architecture_name(feature_extractor: str) -> str:
    """Returns the architecture in a local directory's config.json, or else the last part of the name."""
    directory = Path(feature_extractor).expanduser()
    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads((directory / "config.json").read_text())["architecture"])
    return directory.name


def _extract_features(network: FeatureNetwork, network_name: str, column: str, images: Tensor) -> Tensor:
    extract = network.extract_cached if column == REAL_COLUMN else network
    return extract(images, f"{network_name}, {column}")


def _limit_dinov2_images(images: Tensor) -> Tensor:
    if len(images) <= _MAX_DINOV2_IMAGES:
        return images
    return images[build_fixed_permutation(len(images))[:_MAX_DINOV2_IMAGES]]

"""Runs with custom arguments: a loss, a kernel, a frozen autoencoder, a torch Dataset, fields or a context."""

import torch
from torch import nn
from training.helpers import QUIET, TINY_LATENT, make_images, make_tiny_settings

from bsdegen_fast.training import train

ROW_COUNT = 40
LATENT_SHAPE = (2, 3, 3)


class ConvolutionalAutoencoder(nn.Module):
    """Its BatchNorm and its dropout would change the results outside eval mode."""

    def __init__(self, seed=0):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            self.encoder = nn.Sequential(nn.Conv2d(1, 2, 2, stride=2), nn.BatchNorm2d(2), nn.Dropout(0.5))
            self.decoder = nn.Sequential(nn.ConvTranspose2d(2, 1, 2, stride=2), nn.Sigmoid())

    def encode(self, images):
        return self.encoder(images)

    def decode(self, latents):
        return self.decoder(latents)


class ConvolutionalExtractor(nn.Module):
    """Returns three maps, of which the last has one position. Its dropout would change them outside eval mode."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            first = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Dropout(0.5), nn.ReLU())
            self.stages = nn.ModuleList([first, nn.Conv2d(4, 6, 2, stride=2), nn.Conv2d(6, 5, 3)])

    def forward(self, images):
        maps = [images]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]


class FlippedImages(torch.utils.data.Dataset):
    """Labelled images with a random augmentation."""

    def __init__(self):
        self.images = make_images(ROW_COUNT)

    def __len__(self):
        return ROW_COUNT

    def __getitem__(self, index):
        image = self.images[index]
        return image.flip(2) if torch.rand(()) < 0.5 else image, index % 2


def compute_mean_error(samples, batch):
    return {"mean_error": (samples.mean() - batch.mean()).square()}


def evaluate_cauchy_kernel(squared_distances):
    return 1 / (1 + squared_distances / 10)


def make_context(size=3, seed=0):
    return torch.randn(ROW_COUNT, size, generator=torch.Generator().manual_seed(seed))


def make_fields():
    noise = torch.randn(ROW_COUNT, 2, 6, 6, generator=torch.Generator().manual_seed(0))
    return noise * torch.tensor([30.0, 0.1]).view(2, 1, 1) + torch.tensor([1000.0, -5.0]).view(2, 1, 1)


def build_case(name):
    """Returns the changes to the tiny settings, and the keyword arguments of `train`."""
    functions = {"loss": compute_mean_error, "kernel": evaluate_cauchy_kernel}
    latent = TINY_LATENT | {"image_batch": 4, "local_mmd": True}
    features = {"feature_start": 1, "feature_batch": 8}
    cases = {
        "features": (latent | features, {"feature_extractor": ConvolutionalExtractor(), "context": make_context()}),
        "class_features": (
            features | {"conditional": True},
            {"feature_extractor": ConvolutionalExtractor(), "data": FlippedImages()},
        ),
        "functions": (latent, functions),
        "autoencoder": ({}, {"autoencoder": ConvolutionalAutoencoder(), "loss": compute_mean_error}),
        "dataset": (latent | {"conditional": True}, {"data": FlippedImages()}),
        "fields": ({"layout": "fields", "y0_network": "conv", "y0_channels": 4}, {"data": make_fields()}),
        "latent_context": (latent | {"global_mmd": True}, {"context": make_context(20), "loss": compute_mean_error}),
        "combined": (
            {},
            functions | {"data": FlippedImages(), "autoencoder": ConvolutionalAutoencoder(), "context": make_context()},
        ),
    }
    changes, arguments = cases[name]
    return changes, {"data": make_images(ROW_COUNT)} | arguments


CASE_NAMES = (
    "functions",
    "autoencoder",
    "dataset",
    "fields",
    "latent_context",
    "combined",
    "features",
    "class_features",
)
TWO_RANK_CASE_NAMES = ("fields", "latent_context", "combined", "features")  # together they have every custom argument


def train_case(name, run_directory, steps=2):
    changes, arguments = build_case(name)
    return train(make_tiny_settings(steps=steps, **changes), run_directory, QUIET, **arguments)


def train_resumed_and_uninterrupted(name, directory):
    train_case(name, directory / name / "resumed", steps=2)
    train_case(name, directory / name / "resumed", steps=4)
    return train_case(name, directory / name / "uninterrupted", steps=4)

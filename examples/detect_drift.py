"""Tests whether a new batch of images still comes from the distribution of a reference batch, and where it differs."""

from torch import Tensor

from bsdegen_fast import mmd_test, mmd_witness
from bsdegen_fast.data import DataSettings, load_data

INVERSION_STRIDE = 8  # the last batch has one inverted image in this many
SIGNIFICANCE_LEVEL = 0.01


def build_batches(images: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """Splits images in [0, 1] into a reference half, and the other half unchanged and with three kinds of drift."""
    reference, batch = images.chunk(2)
    partly_inverted = batch.clone()
    partly_inverted[::INVERSION_STRIDE] = 1 - batch[::INVERSION_STRIDE]
    batches = {
        "unchanged": batch,
        "15% darker": 0.85 * batch,
        "shifted by a pixel": batch.roll(1, dims=-1),
        "some inverted": partly_inverted,
    }
    return reference, batches


def find_drifted_rows(reference: Tensor, batch: Tensor, count: int = 5) -> list[int]:
    """Returns the indices of the rows at which the density of `batch` most exceeds that of `reference`."""
    witness = mmd_witness(batch, reference, points=batch)
    return witness.topk(count).indices.tolist()


def main() -> None:
    images = load_data(DataSettings("sample")).values / 255
    reference, batches = build_batches(images)
    for name, batch in batches.items():
        result = mmd_test(reference, batch)
        summary = "no drift found"
        if result.p_value < SIGNIFICANCE_LEVEL:
            summary = f"drift, most in rows {find_drifted_rows(reference, batch)} and pixels {result.top_features(3)}"
        print(f"{name:<20}p = {result.p_value:.3f}  {summary}")


if __name__ == "__main__":
    main()

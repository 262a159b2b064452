"""Trains the default latent model in a custom loop."""

import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from bsdegen_fast import BSDEGen
from bsdegen_fast.data import DataSettings, load_data
from bsdegen_fast.training import EMA, PRESETS, LatentLoss, Muon


def train_model(images: Tensor, epochs: int = 20, path_count: int = 320) -> tuple[BSDEGen, dict[str, float]]:
    """Returns the EMA model, and the loss terms of the last step."""
    model = BSDEGen(PRESETS["quick"].fitted_to(images).model)
    latent_loss = LatentLoss(model, images, paths=path_count)
    optimizer = Muon(model.parameters(), lr=3e-3)
    ema = EMA(model, decay=0.997)
    loader = DataLoader(TensorDataset(images), batch_size=32, shuffle=True, drop_last=True)

    step = 0
    for _ in range(epochs):
        for (batch,) in loader:
            loss_terms = latent_loss(batch)
            loss = torch.stack(list(loss_terms.values())).sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            ema.update(step)
    return ema.model, {name: term.item() for name, term in loss_terms.items()}


def main() -> None:
    images = load_data(DataSettings("sample")).values
    model, loss_terms = train_model(images)
    model.save("latent.safetensors")
    print(f"Wrote latent.safetensors. The last loss terms: {loss_terms}")


if __name__ == "__main__":
    main()

"""A first layer for the network for Y₀, which lets it jump between the modes of the data.

A continuous map from a Gaussian to separate modes must leave some mass between them, where samples are shapeless.
The attribute names are keys of stored state dicts.
"""

import torch
from torch import Tensor, nn

_EMBEDDING_STD = 2.0  # chosen on FashionMNIST. At 0.3 or less, training returns to a continuous map


class OrthantLinear(nn.Linear):
    """A linear layer whose bias also has one learned term for each orthant of the first `bit_count` inputs."""

    def __init__(self, layer: nn.Linear, bit_count: int) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight = layer.weight
        self.bias = layer.bias
        self.bit_count = bit_count
        self.embeddings = nn.Parameter(_EMBEDDING_STD * torch.randn(2**bit_count, layer.out_features))

    def forward(self, input: Tensor) -> Tensor:
        bit_values = 2 ** torch.arange(self.bit_count, device=input.device)
        orthants = ((input[..., : self.bit_count] > 0) * bit_values).sum(-1)
        return super().forward(input) + nn.functional.embedding(orthants, self.embeddings)

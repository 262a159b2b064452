"""BSDE-Gen in a standard PyTorch loop: torchrun --nproc-per-node 2 examples/train_ddp.py"""

import os

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchvision.transforms import v2

from bsdegen_fast import BSDEGen, ModelConfig, fused_mmd
from bsdegen_fast.data import DataSettings, load_data

AUGMENTATION = v2.RandomHorizontalFlip()


def collate_augmented(items: list[tuple[Tensor]]) -> Tensor:
    return torch.stack([AUGMENTATION(image) for (image,) in items])


def main(output_path: str = "ddp.safetensors", epochs: int = 100, image_size: int = 28) -> None:
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(dist.get_rank())  # each rank needs its own noise. DDP broadcasts the weights of rank 0

    dataset = TensorDataset(load_data(DataSettings("sample", image_size=image_size)).values)
    sampler: DistributedSampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=128, sampler=sampler, drop_last=True, collate_fn=collate_augmented)

    shape = (1, image_size, image_size)
    config = ModelConfig(shape, d_x=16, d_w=4, time_steps=8, y0_widths=(256, 512), dropout=0.0, head_scale=0.05)
    model = BSDEGen(config).to(device)
    ddp_model = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))
    bandwidths = (0.1 * image_size, 0.4 * image_size)  # distances between images grow with their side

    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for images in loader:
            _, y = ddp_model(model.draw_x0(len(images)))
            loss = fused_mmd(y, model.to_standard(images.to(device)), bandwidths=bandwidths, unbiased=True)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        if dist.get_rank() == 0:
            print(f"epoch {epoch + 1}: MMD² {loss.item():.4f}")

    if dist.get_rank() == 0:
        model.save(output_path)  # python -m bsdegen_fast.sample ddp.safetensors
    del ddp_model  # it must not outlive its process group
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

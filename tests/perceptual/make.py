"""Writes a tiny DINOv2, a narrow VGG-16, two folders of pictures, and what other programs score.

Run it in this folder, with torch, transformers, lpips, prdc and scikit-image. A new PyTorch needs
TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 for the old file in the lpips package.
"""

import json
from pathlib import Path

import lpips
import numpy as np
import prdc
import torch
from PIL import Image
from safetensors.torch import save_file
from skimage import metrics
from transformers import Dinov2Config, Dinov2Model

torch.manual_seed(0)
torch.set_grad_enabled(False)
coarse = torch.rand(10, 3, 5, 4)
sets = {}
for name, shift in [("real", 0.0), ("fake", 0.25)]:
    Path(name).mkdir(exist_ok=True)
    fine = torch.nn.functional.interpolate(coarse + shift * torch.randn(10, 3, 5, 1), (19, 22))
    sets[name] = (255 * fine.clamp(0, 1)).round()
    for index, picture in enumerate(sets[name]):
        Image.fromarray(picture.permute(1, 2, 0).byte().numpy()).save(f"{name}/{index}.png")

config = Dinov2Config(hidden_size=8, num_attention_heads=2, num_hidden_layers=2, image_size=280)
dinov2 = Dinov2Model(config).eval()
for weight in dinov2.parameters():
    weight.copy_((weight + 0.2 * torch.randn_like(weight)).half())
dinov2.half().save_pretrained("dinov2")
dinov2.float()
mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
resized = [
    torch.nn.functional.interpolate(own / 255, 224, mode="bicubic", antialias=True)
    for own in sets.values()
]
x, y = (dinov2((own - mean) / deviation).pooler_output.double().numpy() for own in resized)
roots = np.sqrt(np.linalg.eigvals(np.cov(x.T) @ np.cov(y.T)).real.clip(0))
distance = (
    np.sum((x.mean(0) - y.mean(0)) ** 2) + np.trace(np.cov(x.T) + np.cov(y.T)) - 2 * roots.sum()
)

network = lpips.LPIPS(net="vgg", pnet_rand=True, verbose=False)
vgg, inputs = {}, 3
for block in network.net.children():
    convs = [
        (index, own) for index, own in block.named_children() if isinstance(own, torch.nn.Conv2d)
    ]
    for index, conv in convs:
        outputs = conv.out_channels if index == convs[-1][0] else 2
        narrow = torch.nn.Conv2d(inputs, outputs, 3, padding=1)
        narrow.weight.copy_((3 * narrow.weight).half())
        narrow.bias.copy_(narrow.bias.abs().half())
        vgg |= {f"features.{index}.{name}": own.half() for name, own in narrow.state_dict().items()}
        setattr(block, index, narrow)
        inputs = outputs
save_file(vgg, "vgg.safetensors")

pairs = list(zip(*(own.double().numpy() for own in sets.values()), strict=True))
shares = prdc.compute_prdc(x, y, nearest_k=1)
expected = {
    "fd_dinov2": distance,
    "precision": shares["precision"],
    "recall": shares["recall"],
    "lpips": network(*(own / 127.5 - 1 for own in sets.values())).mean().item(),
    "psnr": np.mean([metrics.peak_signal_noise_ratio(*own, data_range=255) for own in pairs]),
    "ssim": np.mean(
        [metrics.structural_similarity(*own, data_range=255, channel_axis=0) for own in pairs]
    ),
}
Path("expected.json").write_text(json.dumps(expected, indent=2) + "\n")

"""Writes a narrow Inception network, and what pytorch-fid makes of two sets of pictures with it.

Run it here, with a gantrain binary as its argument and a Python that has pytorch-fid.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from pytorch_fid import fid_score, inception
from safetensors.torch import save_file
from torchvision.models.inception import BasicConv2d

WIDTH, COUNT = 4, 12


def narrow(layer, inputs):
    """Takes its input channels from what first reaches it."""
    old = layer.conv
    layer.conv = torch.nn.Conv2d(
        inputs[0].shape[1], WIDTH, old.kernel_size, old.stride, old.padding, bias=False
    )
    layer.bn = torch.nn.BatchNorm2d(WIDTH, eps=layer.bn.eps, momentum=None)
    torch.nn.init.uniform_(layer.bn.weight, 0.5, 1.5)
    torch.nn.init.uniform_(layer.bn.bias, 0.5, 1.5)


torch.manual_seed(0)
inception.load_state_dict_from_url = lambda *_, **__: inception._inception_v3(
    num_classes=1008, aux_logits=False, weights=None
).state_dict()
layers = inception.fid_inception_v3()
inception.fid_inception_v3 = lambda: layers
network = inception.InceptionV3()
convs = [layer for layer in layers.modules() if isinstance(layer, BasicConv2d)]
hooks = [layer.register_forward_pre_hook(narrow) for layer in convs]
with torch.no_grad():
    network(torch.rand(16, 3, 8, 8))
for hook in hooks:
    hook.remove()
layers.half().float()
kept = {name: t.half() for name, t in layers.state_dict().items() if t.dim() and name[:3] != "fc."}
save_file(kept, "narrow.safetensors")

with tempfile.TemporaryDirectory() as folder:
    sets = []
    for seed in range(2):
        flags = f"--set train.seed={seed} --count {COUNT} --out {folder}/{seed}"
        subprocess.run([sys.argv[1], "sample", "run.toml", *flags.split()], check=True)
        files = sorted(Path(folder, str(seed)).iterdir())
        sets.append(fid_score.get_activations(files, network, COUNT, dims=6 * WIDTH))
x, y = sets
fid = fid_score.calculate_frechet_distance(x.mean(0), np.cov(x.T), y.mean(0), np.cov(y.T))
xx, yy, xy = ((a @ b.T / x.shape[1] + 1) ** 3 for a, b in [(x, x), (y, y), (x, y)])
kid = sum(gram.sum() - gram.trace() for gram in [xx, yy]) / (COUNT * (COUNT - 1)) - 2 * xy.mean()
Path("expected.json").write_text(json.dumps({"fid": fid, "kid": kid}) + "\n")

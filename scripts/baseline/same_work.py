"""Shows that a baseline's step has gantrain's losses and gradients, from the same weights.

    python -m baseline.same_work PRESET

gantrain's tests hold it to the cases in tests/golden. This holds the step that is timed to the same
cases, with their small networks, in f64.
"""

import json
import math
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from . import cyclegan, ddpm, hisd, lofgan, pggan, pix2pix, stylegan2
from .ddpm_unet import UNet
from .training import Trainer, optimizers

GOLDEN = Path(__file__).resolve().parents[2] / "tests" / "golden"
# As in gantrain's own tests. DDPM's tables are rounded to f32.
BOUND = 1e-5
MASK = (1 << 64) - 1

Case = dict[str, Any]
Tensors = Mapping[str, Tensor]
# The trainer, its networks under the case's names, and the batch.
Subject = tuple[Trainer, Mapping[str, nn.Module], list[Tensor]]


def generated(name: str, shape: list[int], scale: float = 1, offset: float = 0) -> Tensor:
    """The rule of tests/golden/README.md."""
    seed = 0xCBF29CE484222325
    for byte in name.encode():
        seed = (seed ^ byte) * 0x100000001B3 & MASK

    def value(index: int) -> float:
        z = (seed + (index + 1) * 0x9E3779B97F4A7C15) & MASK
        z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9 & MASK
        z = (z ^ (z >> 27)) * 0x94D049BB133111EB & MASK
        return offset + scale * (((z ^ (z >> 31)) >> 40) / 2**23 - 1)

    values = [value(index) for index in range(math.prod(shape))]
    return torch.tensor(values, dtype=torch.float32).double().reshape(shape)


def fix_draws(drawer: object, draws: object) -> None:
    vars(drawer)["draw"] = lambda *_: draws


def of_pix2pix(case: Case, inputs: Tensors) -> Subject:
    generator = pix2pix.Generator(case["config"]["ngf"], levels=7, dropout=False)
    discriminator = pix2pix.Discriminator(case["config"]["ndf"])
    trainer = pix2pix.Trainer(generator, discriminator, 0)
    return trainer, {"G": generator, "D": discriminator}, [inputs["real_A"], inputs["real_B"]]


def of_cyclegan(case: Case, inputs: Tensors) -> Subject:
    trainer = cyclegan.Trainer(case["config"]["ngf"], 0, torch.device("cpu"))
    networks = dict(zip(["G_A", "G_B", "D_A", "D_B"], trainer.networks, strict=True))
    return trainer, networks, [inputs["real_A"], inputs["real_B"]]


def of_ddpm(case: Case, inputs: Tensors) -> Subject:
    unet = UNet(case["config"]["dim"])
    trainer = ddpm.Trainer(ddpm.Diffusion(unet), 0, largest_norm=math.inf)
    fix_draws(trainer, (torch.tensor(case["draws"]["t"]), inputs["noise"]))
    return trainer, {"unet": unet}, [inputs["image"]]


def of_lofgan(case: Case, inputs: Tensors) -> Subject:
    config, draws = case["config"], case["draws"]
    width = case["tensors"][0]["shape"][0]
    generator = lofgan.Generator(width)
    discriminator = lofgan.Discriminator(config["dis"]["nf"], 4, config["dis"]["num_classes"])
    shares = inputs["mix"] / inputs["mix"].sum(dim=1, keepdim=True)
    fix_draws(
        generator, lofgan.Draws(shares, draws["base_index"], torch.tensor(draws["positions"]))
    )
    trainer = lofgan.Trainer(generator, discriminator, 0, config["w_gp"])
    batch = [inputs["images"], torch.tensor(draws["labels"])]
    return trainer, {"gen": generator, "dis": discriminator}, batch


def of_hisd(case: Case, inputs: Tensors) -> Subject:
    config, draws = case["config"], case["draws"]
    sizes = hisd.Sizes(
        attributes=[len(tag["attributes"]) for tag in config["tags"]],
        conditions=[tag["tag_irrelevant_conditions_dim"] for tag in config["tags"]],
        style=config["style_dim"],
        noise=config["noise_dim"],
        encoder=config["encoder"]["channels"],
        decoder=config["decoder"]["channels"],
        translator=config["translators"]["channels"],
        extractor=config["extractors"]["channels"],
        discriminator=config["discriminators"]["channels"],
        mapper_pre=config["mappers"]["pre_channels"],
        mapper_post=config["mappers"]["post_channels"],
    )
    trainer = hisd.Trainer(sizes, 0, torch.device("cpu"), largest_norm=math.inf)
    attributes = draws["source_attribute"], draws["target_attribute"]
    fix_draws(trainer, (draws["tag"], *attributes, inputs["z"]))
    batch = [inputs["images"], torch.tensor(draws["conditions"]).double()]
    return trainer, {"gen": trainer.generator, "dis": trainer.discriminator}, batch


def of_pggan(case: Case, inputs: Tensors) -> Subject:
    config = case["config"]
    sizes = (config["resolution"], case["draws"]["alpha"], config["fmap_base"], config["fmap_max"])
    generator = pggan.Generator(config["latent_size"], *sizes)
    discriminator = pggan.Discriminator(config["mbstd_group_size"], *sizes)
    trainer = pggan.Trainer(generator, discriminator)
    fix_draws(trainer, (inputs["z"], inputs["mix"]))
    return trainer, {"gen": generator, "dis": discriminator}, [inputs["images"]]


def of_stylegan2(case: Case, inputs: Tensors) -> Subject:
    config, draws = case["config"], case["draws"]
    keys = "img_resolution z_dim w_dim mapping_layers channel_base channel_max conv_clamp"
    sizes = stylegan2.Sizes(*(config[key] for key in [*keys.split(), "mbstd_group_size"]))
    intervals = config["G_reg_interval"], config["D_reg_interval"]
    trainer = stylegan2.Trainer(sizes, config["r1_gamma"], intervals, torch.device("cpu"))
    trainer.path_mean = inputs["gen.pl_mean"]
    noise = [
        inputs[f"noise.b{side}.conv{at}"] for side in sizes.sides for at in range(side == 4, 2)
    ]
    vars(trainer).update(
        draw=lambda count: stylegan2.Draws(
            [inputs[name][:count] for name in ("z", "z_mix")],
            draws["mixing_cutoff"],
            [own[:count] for own in noise],
        ),
        draw_direction=lambda _: inputs["pl_noise"],
        draw_augmentation=lambda _, is_real: draws["augment_real" if is_real else "augment_fake"],
    )
    return trainer, {"gen": trainer.generator, "dis": trainer.discriminator}, [inputs["real"]]


SUBJECTS: dict[str, tuple[str, Callable[[Case, Tensors], Subject]]] = {
    "pix2pix": ("pix2pix-vanilla-a", of_pix2pix),
    "cyclegan": ("cyclegan-lsgan-a", of_cyclegan),
    "ddpm": ("ddpm-l1-a", of_ddpm),
    "lofgan": ("lofgan-a", of_lofgan),
    "hisd": ("hisd-a", of_hisd),
    "pggan": ("pggan-wgangp-a", of_pggan),
    "stylegan2": ("stylegan2-ada-a", of_stylegan2),
}


def take_step(subject: Subject, tensors: Tensors) -> tuple[Tensors, list[Tensors]]:
    """Gives each update's loss and gradients. As in a case, all start from the same weights."""
    trainer, networks, batch = subject
    whole = nn.ModuleDict(networks)
    gradients: list[Tensors] = []

    def reset() -> None:
        # A later update may go back through a graph that the first one left.
        for name, tensor in whole.state_dict().items():
            if name in tensors:
                tensor.data.copy_(tensors[name])

    def in_place_of_a_step() -> None:
        parameters = whole.named_parameters()
        gradients.append({name: own.grad for name, own in parameters if own.grad is not None})
        reset()

    for optimizer in optimizers(trainer):
        vars(optimizer)["step"] = in_place_of_a_step
    reset()
    return trainer.step(batch), gradients


def largest_difference(recipe: str) -> float:
    name, make_subject = SUBJECTS[recipe]
    case = json.loads((GOLDEN / f"{name}.json").read_text())
    tensors = {spec["name"]: generated(**spec) for spec in case["tensors"]}
    inputs = {name.removeprefix("input."): tensor for name, tensor in tensors.items()}
    losses, gradients = take_step(make_subject(case, inputs), tensors)
    phases = {phase["name"]: phase for phase in case["phases"]}
    differences = []
    for (update, loss), own in zip(losses.items(), gradients, strict=True):
        terms, summaries = phases[update]["losses"], phases[update]["grads"]
        total = next((terms[key] for key in ("total", "G", "D") if key in terms), None)
        differences.append(abs(loss.item() / (total or sum(terms.values())) - 1))
        top = max(summary["norm"] for summary in summaries.values())
        for weight, summary in summaries.items():
            actual = own.get(weight, torch.zeros_like(tensors[weight]))
            probe = (actual * generated(f"probe.{weight}", list(actual.shape))).sum()
            errors = actual.norm() - summary["norm"], probe - summary["probe"]
            differences += [abs(error.item()) / (summary["norm"] + 1e-6 * top) for error in errors]
    return float(torch.tensor(differences).max())


def main() -> None:
    torch.set_default_dtype(torch.float64)
    difference = largest_difference(sys.argv[1].split("-")[0])
    print(f"its losses and gradients are within {difference:.0e} of the golden case's")
    sys.exit(not difference <= BOUND)


if __name__ == "__main__":
    main()

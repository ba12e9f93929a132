"""Merge the patch tokens of DINOv2 with QuickMerge++, and draw the saliency and the clusters over the image.

    python examples/merge_tokens.py photo.jpg --clusters 12 --output merged.png

It needs the `examples` extra, and downloads the model on first use. Without a GPU the kernels run on the simulator.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from transformers import AutoModel

import opspec
from opspec.ops import attention_entropy, cosine_similarity, quickmerge

IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def patch_tokens(model: torch.nn.Module, picture: Image.Image) -> torch.Tensor:
    """Every layer's output, without the class token and registers: `[layers, 1, patches, width]`."""
    pixels = (np.asarray(picture) / 255 - IMAGENET_MEAN) / IMAGENET_DEVIATION
    batch = torch.from_numpy(pixels).permute(2, 0, 1)[None].to(model.device, torch.float32)
    with torch.no_grad():
        layers = model(pixel_values=batch, output_hidden_states=True).hidden_states[1:]
    return torch.stack(layers)[:, :, -((picture.width // model.config.patch_size) ** 2) :]


def errors_against_f64(x: torch.Tensor, entropy: torch.Tensor) -> dict[str, float]:
    """The largest differences from the same formulas in torch with f64."""
    exact = x.double()
    attention = (exact @ exact.mT * x.shape[-1] ** -0.5).softmax(-1)
    norms = exact[-1].norm(dim=-1, keepdim=True)
    cosines = exact[-1] @ exact[-1].mT / (norms * norms.mT + 1e-8)
    return {
        "attention_entropy": (entropy - torch.special.entr(attention).sum(-1).mean(0)).abs().max().item(),
        "cosine_similarity": (cosine_similarity(x[-1]) - cosines).abs().max().item(),
    }


def draw(picture: Image.Image, entropy: np.ndarray, labels: np.ndarray) -> Figure:
    """`entropy` and `labels` have one value for each patch, in rows and columns."""
    saliency = 1 - (entropy - entropy.min()) / (np.ptp(entropy) + 1e-8)
    figure = Figure(figsize=(13, 4.6), layout="constrained")
    panels = figure.subplots(1, 3)
    extent = (0, len(labels), len(labels), 0)
    titles = ("Image", "Saliency", f"{labels.size} patches in {labels.max() + 1} clusters")
    for panel, title in zip(panels, titles, strict=True):
        panel.imshow(picture if panel is panels[0] else picture.convert("L").convert("RGB"), extent=extent)
        panel.set(title=title, xticks=[], yticks=[])
    brightest = np.quantile(saliency, 0.97)  # a few tokens of huge norm would leave all the others dark
    shades = panels[1].imshow(saliency, extent=extent, cmap="inferno", alpha=0.65, vmin=0, vmax=brightest)
    figure.colorbar(shades, shrink=0.8, extend="max")
    panels[2].imshow(colormaps["hsv"](labels * 0.618 % 1), extent=extent, alpha=0.4)
    borders = [[(c + 1, r), (c + 1, r + 1)] for r, c in np.argwhere(np.diff(labels, axis=1))]
    borders += [[(c, r + 1), (c + 1, r + 1)] for r, c in np.argwhere(np.diff(labels, axis=0))]
    panels[2].add_collection(LineCollection(borders, colors="white", linewidths=1.2))
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image", type=Path)
    parser.add_argument("--output", type=Path, default=Path("merged.png"))
    parser.add_argument("--clusters", type=int, default=12)
    parser.add_argument("--patches", type=int, default=16, help="patches along each side of the image's central square")
    parser.add_argument("--model", default="facebook/dinov2-small", help="a DINOv2 model's name or folder")
    options = parser.parse_args(argv)
    if options.patches < 1 or not 1 <= options.clusters <= options.patches**2:
        parser.error("--patches must be positive, and --clusters from 1 to its square")

    try:
        image = ImageOps.exif_transpose(Image.open(options.image)).convert("RGB")
        model = AutoModel.from_pretrained(options.model).to("cuda" if torch.cuda.is_available() else "cpu").eval()
        picture = ImageOps.fit(image, (options.patches * model.config.patch_size,) * 2)
        x = patch_tokens(model, picture)
        merged, labels = quickmerge(x, options.clusters, seed=0)
        entropy = attention_entropy(x)
        grids = (values.reshape(options.patches, -1).cpu().numpy() for values in (entropy, labels))
        draw(picture, *grids).savefig(options.output, dpi=110)
    except (OSError, opspec.Error) as error:
        parser.exit(1, f"{error}\n")
    print(f"Merged {list(x[-1].shape)} into {list(merged.shape)}, and wrote {options.output}.")
    for name, difference in errors_against_f64(x, entropy).items():
        print(f"{name} differs from torch in f64 by at most {difference:.1e}")


if __name__ == "__main__":
    main()

"""Makes the bundled stand-in for Ambiguous-MNIST, by the method of Mukhoti et al. (2023) at a smaller scale.

    python tools/make_ambiguous.py

A VAE decodes mixtures of training digits. Those on which an ensemble is uncertain, but of one mind, are kept,
and their ten labels are drawn from the ensemble: the set is model-labelled.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from rejectbench.bench.data.named import BUNDLED, named_dataset
from rejectbench.models.networks import Shape, convnet, mlp
from rejectbench.models.spec import ModelSpec, Recipe
from rejectbench.models.training import train

IMAGES, CANDIDATES, ENSEMBLE, LATENT = 2000, 200_000, 5, 32
MOST_DISAGREEMENT, ENTROPY_RANGE, BINS = 0.05, (0.05, 1.6), 50  # in nats


class VAE(nn.Module):
    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.encoder, self.decoder = mlp(784, 512, 256, 2 * LATENT), mlp(LATENT, 256, 512, 784)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """The latent mean and log-variance."""
        return self.encoder(x.flatten(1)).chunk(2, dim=1)


def negative_elbo(vae: VAE, x: Tensor, labels: Tensor, progress: Tensor) -> Tensor:
    mean, log_variance = vae(x)
    decoded = vae.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
    divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
    return (binary_cross_entropy_with_logits(decoded, x.flatten(1), reduction="sum") + divergence) / len(x)


def mixtures(vae: VAE, by_class: Tensor, count: int) -> Tensor:
    """by_class: latent means, [classes, digits, latent]. Each image mixes two to four of distinct classes."""
    classes = torch.rand(count, 10).argsort(dim=1)[:, :4]
    latents = by_class[classes, torch.randint(by_class.shape[1], (count, 4))]
    weights = torch.empty(count, 4).exponential_() * (torch.arange(4) < torch.randint(2, 5, (count, 1)))
    images = vae.decoder((latents * (weights / weights.sum(dim=1, keepdim=True))[:, :, None]).sum(dim=1)).sigmoid()
    like_mnist = (images - images.mean()) / images.std() * 0.3081 + 0.1307
    return ((1.2 * like_mnist - 0.15).clamp(0, 1) * 255).round().byte().view(-1, 1, 28, 28)


def main() -> None:
    x, labels = named_dataset("mnist").train
    vae = train(ModelSpec("vae", VAE, negative_elbo, Recipe(8, 0.002)), x, labels, 10)
    ensemble = [
        train(ModelSpec("member", convnet, recipe=Recipe(2, seed=100 + n)), x, labels, 10) for n in range(ENSEMBLE)
    ]
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    by_class = torch.stack([vae(x[labels == label][:4000] / 255)[0] for label in range(10)])
    images = torch.cat([mixtures(vae, by_class, 1000) for _ in range(CANDIDATES // 1000)])
    opinions = torch.stack(
        [torch.cat([member(part / 255) for part in images.split(250)]) for member in ensemble]
    ).softmax(dim=2)
    consensus = opinions.mean(dim=0)
    entropy = torch.special.entr(consensus).sum(dim=1)
    disagreement = entropy - torch.special.entr(opinions).sum(dim=2).mean(dim=0)
    usable = (
        (disagreement <= MOST_DISAGREEMENT) & (entropy >= ENTROPY_RANGE[0]) & (entropy <= ENTROPY_RANGE[1])
    ).nonzero()[:, 0]

    # A bin's quota grows with the fifth root of its count, which nearly evens out the levels of ambiguity.
    bins = torch.bucketize(entropy[usable], torch.linspace(*ENTROPY_RANGE, BINS + 1))
    chosen = usable[torch.multinomial(bins.bincount()[bins].float() ** -0.8, IMAGES)]
    chosen = chosen[torch.randperm(IMAGES)]
    drawn = torch.multinomial(consensus[chosen], 10, replacement=True)
    np.savez_compressed(BUNDLED / "ambiguous-stand-in.npz", images=images[chosen].numpy(), labels=drawn.byte().numpy())
    print(f"Kept {IMAGES} of {len(usable)} usable images; their mean entropy is {entropy[chosen].mean():.2f} nats.")


if __name__ == "__main__":
    main()

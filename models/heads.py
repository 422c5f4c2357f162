"""RBF output layers for any feature extractor. Their scores are minus their distances."""

import torch
from torch import Tensor, nn

from rejectbench.models.losses import is_label


class RBFHead(nn.Module):
    """d_k = |A_k^T f + b_k|_p^p (Habib Zadeh et al., eq. 2.3).

    dimensions: the columns of each A_k; None makes every A_k the identity.
    """

    def __init__(self, features: int, classes: int, dimensions: int | None = 2, p: int = 1, bias: bool = True) -> None:
        super().__init__()
        self.classes, self.p = classes, p
        self.projection = nn.Linear(features, classes * dimensions, bias=bias) if dimensions else None
        self.centres = None if dimensions else nn.Parameter(torch.randn(classes, features))

    def offsets(self, features: Tensor) -> Tensor:
        """A_k^T f + b_k, as [batch, classes, dimensions]."""
        if self.projection is not None:
            return self.projection(features).unflatten(1, (self.classes, -1))
        assert self.centres is not None
        return features[:, None] - self.centres

    def forward(self, features: Tensor) -> Tensor:
        sizes = self.offsets(features).abs()
        return -(sizes if self.p == 1 else sizes.pow(self.p)).sum(dim=2)


class FixedCodeHead(nn.Module):
    """LeNet5's first strategy: squared distances from a scaled tanh to fixed vectors of +1 and -1.

    codes: [classes, features]. The scale puts +1 and -1 where the tanh bends most, short of saturation.
    """

    codes: Tensor

    def __init__(self, codes: Tensor) -> None:
        super().__init__()
        self.register_buffer("codes", codes.float())

    def forward(self, features: Tensor) -> Tensor:
        squashed = 1.7159 * torch.tanh(features * (2 / 3))
        return -(squashed[:, None] - self.codes).square().sum(dim=2)


class KernelHead(nn.Module):
    """log K_c = -mean((W_c h - e_c)^2) / (2 sigma^2) (Cramer and Allen, eq. 2). The e_c are moving averages."""

    sums: Tensor
    counts: Tensor

    def __init__(self, features: int, classes: int, centroid_size: int, sigma: float, momentum: float = 0.99) -> None:
        super().__init__()
        self.sigma, self.momentum = sigma, momentum
        self.projection = nn.Linear(features, classes * centroid_size, bias=False)
        self.register_buffer("counts", torch.full((classes, 1), 12.0))
        self.register_buffer("sums", 0.05 * self.counts * torch.randn(classes, centroid_size))

    @property
    def centroids(self) -> Tensor:
        return self.sums / self.counts

    def embed(self, features: Tensor) -> Tensor:
        """W_c h for every class, as [batch, classes, centroid size]."""
        return self.projection(features).unflatten(1, (self.sums.shape[0], -1))

    def forward(self, features: Tensor) -> Tensor:
        return -(self.embed(features) - self.centroids).square().mean(dim=2) / (2 * self.sigma**2)

    @torch.no_grad()
    def update_centroids(self, features: Tensor, labels: Tensor) -> None:
        embeddings = self.embed(features)
        members = is_label(embeddings, labels).to(embeddings.dtype)[:, :, None]
        self.counts.lerp_(members.sum(dim=0), 1 - self.momentum)
        self.sums.lerp_((members * embeddings).sum(dim=0), 1 - self.momentum)

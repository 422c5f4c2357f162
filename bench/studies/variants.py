"""The first paper's experiments on what its networks learn: Table 1, Figures 4 to 7, and negative examples."""

__lazy_modules__ = ["sklearn.manifold", "threadpoolctl"]

import numpy as np
import pandas as pd
import torch
from sklearn.manifold import TSNE
from threadpoolctl import threadpool_limits
from torch import Tensor

from rejectbench.bench.data.dataset import Split
from rejectbench.bench.harness.attacking import rubbish_images
from rejectbench.bench.harness.model import Model
from rejectbench.bench.harness.workers import Site
from rejectbench.models.classifier import REJECT
from rejectbench.models.inputs import to_float_inputs
from rejectbench.models.negatives import negative_examples
from rejectbench.models.probabilities import threshold_from_lambda
from rejectbench.models.seeding import fork_seeded_rng
from rejectbench.models.thresholds import calibrate, calibrate_with_negatives


def mistakes(model: Model, test: Split, site: Site) -> pd.DataFrame:
    """The test inputs that the network gets wrong when it may not reject."""
    wrong = model.judge(site.device).read(test.x).scores.argmax(dim=1).cpu() != test.labels
    return pd.DataFrame({"model": model.name, "index": wrong.nonzero()[:, 0].numpy()})


def accuracy_by_lambda_eval(model: Model, margin: int, test: Split, site: Site) -> pd.DataFrame:
    """Figure 7."""
    best, answers = model.judge(site.device).read(test.x).scores.cpu().max(dim=1)
    grid = range(0, 3001, 25)
    right = [int(((answers == test.labels) & (-best <= threshold_from_lambda(value))).sum()) for value in grid]
    return pd.DataFrame({"margin": margin, "lambda_eval": grid, "right": right, "inputs": len(test.x)})


@torch.no_grad()
def feature_map(model: Model, test: Split, site: Site) -> pd.DataFrame:
    """Figure 4: t-SNE of the features."""
    features = _in_parts(model.classifier.network.get_submodule("0"), test.x).numpy()
    with threadpool_limits(1):  # its sums depend on the threads' order
        tsne = TSNE(perplexity=min(120, len(features) // 4), max_iter=400, random_state=0)
        places = tsne.fit_transform(features).round(2)
    return pd.DataFrame({"x": places[:, 0], "y": places[:, 1], "label": test.labels.numpy()})


@torch.no_grad()
def output_histograms(model: Model, test: Split, site: Site) -> pd.DataFrame:
    """Figure 5: each class's one output, on its own digits and on the others."""
    extractor, head = model.classifier.network.children()
    outputs = head.offsets(_in_parts(extractor, test.x))[:, :, 0].numpy()  # type: ignore[operator]
    frames = []
    for digit, values in enumerate(outputs.T):
        edges, own = np.histogram_bin_edges(values, 80), test.labels.numpy() == digit
        counts = {"own": np.histogram(values[own], edges)[0], "others": np.histogram(values[~own], edges)[0]}
        frames.append(pd.DataFrame({"digit": digit, "output": (edges[1:] + edges[:-1]) / 2, **counts}))
    return pd.concat(frames)


def rejection_rules(model: Model, held_out: Split, test: Split, fashion: Tensor, site: Site) -> pd.DataFrame:
    """What three ways of choosing the threshold accept, of digits and of things that aren't digits."""
    with fork_seeded_rng(0):
        for_choosing, noise_and_shuffled = (
            negative_examples(to_float_inputs(part.x[:2000])) for part in (held_out, test)
        )
    rules = {
        "one threshold, 98%": calibrate(model.classifier, *held_out, accuracy=0.98),
        "per class, 98%": calibrate(model.classifier, *held_out, accuracy=0.98, per_class=True),
        "cross-validated": calibrate_with_negatives(model.classifier, *held_out, for_choosing).classifier,
    }
    uniform, shuffled = noise_and_shuffled.chunk(2)
    sets = {
        "digits": test.x,
        "uniform noise": uniform,
        "shuffled digits": shuffled,
        "Gaussian rubbish": rubbish_images(tuple(test.x.shape[1:]), 0, 1000),
        "Fashion-MNIST": fashion,
    }
    rows = []
    for name, x in sets.items():
        reading, truth = model.classifier.read_batched(x), test.labels if name == "digits" else REJECT
        rows += [(model.name, rule, name, len(x), int((c.decide(reading) == truth).sum())) for rule, c in rules.items()]
    return pd.DataFrame(rows, columns=["model", "rule", "set", "inputs", "right"])


def _in_parts(network: torch.nn.Module, x: Tensor) -> Tensor:
    return torch.cat([network(to_float_inputs(part)) for part in x.split(250)])

"""PGD beside Foolbox, ART and torchattacks (`pip install --no-deps torchattacks`), with the same steps.

Each peer gets its fastest batch size. Our time includes preparing the model. We stop on an input once it is
broken and the peers don't, so most cases use an eps at which few break: there the work is the same.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial

import foolbox
import resnets
import torch
import torchattacks
from art.attacks.evasion import ProjectedGradientDescent
from art.estimators.classification import PyTorchClassifier
from timing import add_machine_options, fastest_batch, timed, use_machine
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from rejectbench import Classifier, load, load_data
from rejectbench.attacks.engine.executor import Executor
from rejectbench.attacks.goal import ANY_WRONG, Goal
from rejectbench.attacks.pgd import PGD

# model, inputs, steps, eps
CASES = (
    ("cnn", 100, 100, 0.03),
    ("cnn", 1000, 40, 0.03),
    ("cnn", 1000, 40, 0.1),
    ("cnn", 10_000, 10, 0.03),
    ("resnet18-torchvision", 100, 20, 0.01),
    ("resnet18-torchvision", 1000, 20, 0.01),
    ("resnet18-cifar", 32, 10, 0.01),
    ("resnet18-cifar", 128, 40, 0.01),
)


def ours(network: nn.Module, x: Tensor, labels: Tensor, steps: int, eps: float) -> Tensor:
    model, attack = Executor(Classifier(network), x[:64]), PGD(steps, step_size=0.25)
    goal = Goal(labels, torch.full_like(labels, ANY_WRONG), torch.arange(len(x), device=x.device), "linf", eps)
    return torch.cat([attack(model, x[rows], goal[rows]) for rows in goal.seeds.split(model.rows_at_once)])


def by_foolbox(network: nn.Module, x: Tensor, labels: Tensor, steps: int, eps: float) -> Tensor:
    attack = foolbox.attacks.LinfPGD(rel_stepsize=0.25, steps=steps)
    return attack.run(foolbox.PyTorchModel(network, (0, 1), x.device), x, labels, epsilon=eps)


def by_art(network: nn.Module, x: Tensor, labels: Tensor, steps: int, eps: float) -> Tensor:
    settings = {"clip_values": (0, 1), "device_type": "gpu" if x.is_cuda else "cpu"}
    estimator = PyTorchClassifier(network, nn.CrossEntropyLoss(), tuple(x.shape[1:]), 10, **settings)
    attack = ProjectedGradientDescent(
        estimator, eps=eps, eps_step=eps / 4, max_iter=steps, num_random_init=1, batch_size=len(x), verbose=False
    )
    return torch.from_numpy(attack.generate(x.cpu().numpy(), labels.cpu().numpy())).to(x)


def by_torchattacks(network: nn.Module, x: Tensor, labels: Tensor, steps: int, eps: float) -> Tensor:
    return torchattacks.PGD(network, eps, eps / 4, steps)(x, labels)


def in_batches(attack: Callable[..., Tensor], size: int, x: Tensor, labels: Tensor, steps: int) -> Tensor:
    return torch.cat([attack(*part, steps) for part in zip(x.split(size), labels.split(size), strict=True)])


def peak_flops(device: torch.device) -> float:
    """Of a wide float32 convolution, which on a CPU runs nearer the limit than a matrix product does."""
    x = torch.randn(1024 if device.type == "cuda" else 32, 256, 16, 16, device=device)
    convolve = partial(torch.conv2d, x.to(memory_format=torch.channels_last), x.new_ones(256, 256, 3, 3))
    return 2 * len(x) * 14**2 * 256**2 * 9 / min(timed(convolve)[1] for _ in range(5))


def flops_per_gradient(network: nn.Module, x: Tensor) -> int:
    with FlopCounterMode(display=False) as counter:
        network(x[:1])
    return 2 * counter.get_total_flops()  # by the direct method: skipping work can lift the share above 100%


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the cases whose model's name starts so")
    options = add_machine_options(parser).parse_args()
    device = use_machine(options)
    warnings.simplefilter("ignore")
    images, all_labels = (part.to(device) for part in load_data("mnist").test)
    peak = peak_flops(device)
    print(f"The float32 limit: {peak / 1e9:.0f} GFLOP/s")
    for name, inputs, steps, eps in (case for case in CASES if case[0].startswith(options.only)):
        x, labels = images[:inputs] / 255, all_labels[:inputs]
        x, network = (resnets.at_32x32(x), resnets.trained(name)) if name in resnets.FORMS else (x, load(name).network)
        network = network.to(device).eval().requires_grad_(False)
        ours(network, x[:8], labels[:8], 1, eps)  # the peers warm up while their batch size is chosen
        runs = {"rejectbench": partial(ours, network, x, labels, steps, eps)}
        for peer, attack in (("Foolbox", by_foolbox), ("ART", by_art), ("torchattacks", by_torchattacks)):
            bound = partial(attack, network, eps=eps)
            size = fastest_batch(partial(bound, steps=2), x, labels)
            runs[f"{peer}, batch {size}"] = partial(in_batches, bound, size, x, labels, steps)
        print(f"\n{name}, {inputs} inputs, {steps} steps, eps {eps}")
        times = []
        for title, run in runs.items():
            points, seconds = timed(run)
            wrong = (Classifier(network).predict(points) != labels).float().mean()
            print(f"  {title:26}{seconds:7.2f} s  {wrong:6.1%} wrong", flush=True)
            times.append(seconds)
        rate = inputs * steps / times[0]
        share = rate * flops_per_gradient(network, x) / peak
        print(f"  {min(times[1:]) / times[0]:.1f}x the fastest peer; {rate:.0f} steps/s, {share:.0%} of the limit")


if __name__ == "__main__":
    main()

"""The registry, the shipped weights and training."""

import dataclasses

import pytest
import torch
from helpers import linear_problem

from rejectbench import BadInput, ModelSpec, Recipe, load, load_data, register_model
from rejectbench.bench.report.beside_papers import published
from rejectbench.hashing import compute_hash
from rejectbench.models.networks import convnet
from rejectbench.models.pretrained import load_pretrained_network
from rejectbench.models.spec import MODELS
from rejectbench.models.training import train
from rejectbench.models.variants import study_specs

ALL_SPECS = [*(MODELS[name] for name in MODELS.names()), *study_specs()]
SHIPPED = [spec for spec in ALL_SPECS if spec.name.startswith(("cnn", "rbf-", "duq", "lenet5"))]


def test_every_built_in_recipe_has_its_weights(mnist):
    assert [spec.name for spec in SHIPPED if load_pretrained_network(spec, mnist) is None] == []


@pytest.mark.parametrize(("name", "paper"), published("paper1_table2").to_numpy().tolist())
def test_table_2_is_reached(name, paper, mnist):
    scores = (
        MODELS[name].build_classifier(load_pretrained_network(MODELS[name], mnist)).read_batched(mnist.test.x).scores
    )
    assert int((scores.argmax(dim=1) == mnist.test.labels).sum()) >= round(100 * paper) - 15


def test_a_threshold_is_set_on_held_out_images(mnist):
    x, labels = mnist.held_out
    assert int((load("rbf-ml@95").predict(x / 255) == labels).sum()) == 0.95 * len(x)
    assert len(mnist.train.x) + len(x) == 60_000


@pytest.mark.parametrize("name", MODELS.names())
def test_every_recipe_trains_on_other_shapes(name):
    _, x, y = linear_problem((3, 12, 20), classes=3, inputs=32)
    spec = MODELS[name]
    network = train(dataclasses.replace(spec, recipe=dataclasses.replace(spec.recipe, epochs=1)), x, y, 3)
    scores = spec.classifier(network).scores(x)
    assert scores.shape == (32, 3) and scores.isfinite().all()


def test_training_resumes_to_the_same_weights(problem):
    _, x, y = problem
    spec, epochs = ModelSpec("m", convnet, recipe=Recipe(epochs=4, batch_size=16, noise=0.1)), []

    def stop_after_two(done):
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(spec, x, y, 10, checkpoint="key", on_epoch=stop_after_two)
    resumed = train(spec, x, y, 10, checkpoint="key", on_epoch=epochs.append)
    assert epochs == [3, 4]
    assert compute_hash(dict(resumed.state_dict())) == compute_hash(dict(train(spec, x, y, 10).state_dict()))


def test_diverged_training_is_refused(problem):
    spec = ModelSpec("m", convnet, loss=lambda network, x, y, progress: network(x).sum() * torch.nan)
    with pytest.raises(BadInput, match="diverged"):
        train(spec, *problem[1:], 10)


def test_a_duplicate_name_is_refused():
    with pytest.raises(BadInput, match="already registered"):
        register_model(ModelSpec("cnn", convnet))


def test_duq_meets_the_second_papers_table(mnist):
    duq = load("duq")
    digits, fashion = (duq.read_batched(data.test.x) for data in (mnist, load_data("fashion-mnist")))
    assert (digits.scores.argmax(dim=1) == mnist.test.labels).sum() >= 9860
    assert (duq.decide(digits) < 0).sum() <= 1410 and (duq.decide(fashion) < 0).sum() >= 9990

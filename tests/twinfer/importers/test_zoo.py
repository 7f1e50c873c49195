"""The generated networks."""

import math

import numpy as np
import onnx
import pytest

from twinfer.errors import ModelError
from twinfer.importers import read_model, zoo
from twinfer.numpy_backend.operators import evaluate_network

TORCHVISION_PARAMETERS = {"mobilenet_v2": 3_504_872, "resnet50": 25_557_032}


@pytest.mark.parametrize("name", zoo.NAMES)
def test_a_model_is_valid_and_has_torchvisions_size(name):
    model = zoo.generate(name)
    onnx.checker.check_model(model)
    learned = (x for x in model.graph.initializer if x.name.endswith((".weight", ".bias")))
    assert sum(math.prod(x.dims) for x in learned) == TORCHVISION_PARAMETERS[name]


def test_weights_are_the_same_every_time():
    assert zoo.generate("mobilenet_v2") == zoo.generate("mobilenet_v2")


@pytest.mark.parametrize(("shapes", "batch"), [(None, 1), ({"input": (3, 3, 224, 224)}, 3)])
def test_the_batch_is_open_and_defaults_to_one(shapes, batch):
    for source in ("zoo:mobilenet_v2", zoo.generate("mobilenet_v2")):
        network = read_model(source, shapes)
        assert network.inputs == ("input",)
        assert network.types[network.outputs["output"]].shape == (batch, 1000)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ModelError, match="no 'vgg'; it has mobilenet_v2, resnet50"):
        read_model("zoo:vgg")


@pytest.mark.full
@pytest.mark.parametrize("name", zoo.NAMES)
def test_activations_stay_of_order_one_and_follow_the_input(name):
    network, random, scores = read_model(f"zoo:{name}"), np.random.default_rng(0), []
    for low in (-1, 0):
        image = np.float32(random.uniform(low, 1, (1, 3, 224, 224)))
        values = evaluate_network(network, {"input": image})
        results = [values[node.output] for node in network.nodes]
        assert all(0.2 < np.sqrt(np.mean(y**2)) < 4 for y in results)
        assert any(y.max() == 6 for y in results) == (name == "mobilenet_v2")
        scores.append(values["output"])
    assert np.std(scores[0] - scores[1]) > 0.1

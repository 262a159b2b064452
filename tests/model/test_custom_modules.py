"""Custom modules are trained, saved, resumed and never shared between models."""

import copy
import random
from functools import partial, wraps
from types import MethodType

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from training.helpers import QUIET, assert_same_run, make_tiny_settings

from bsdegen_fast import MLP, BSDEGen, LinearGenerator, LinearProcess, Process, load
from bsdegen_fast.training import TrainingStep, train

pytestmark = pytest.mark.usefixtures("no_plots")
D_X = 3
D_Y = 2
D_W = 3
CONFIG = make_tiny_settings(shape=(D_Y,)).model


class VectorField(nn.Linear):
    """A learned drift or diffusion."""

    def __init__(self):
        super().__init__(D_X, D_X)

    def forward(self, t, x):
        return super().forward(x).tanh()

    def compute_half(self, t, x):
        return self(t, x) / 2


class LearnedGenerator(nn.Linear):
    def __init__(self):
        super().__init__(D_Y, D_Y)

    def forward(self, t, x, y, z):
        return super().forward(y) + z.square().sum(-1)


def scale_y(factor, t, x, y, z):
    return factor * y


def build_random_network(rng, in_features, out_features):
    width = rng.randint(2, 6)
    if rng.random() < 0.25:
        return MLP([in_features, width, width, out_features])
    shared_layer = nn.Linear(width, width)
    hidden_blocks = [
        [nn.Tanh()],
        [nn.Dropout(0.3)],
        [nn.BatchNorm1d(width)],
        [nn.PReLU()],
        [nn.Linear(width, width).requires_grad_(False)],
        [nn.utils.parametrizations.weight_norm(nn.Linear(width, width))],
        [shared_layer, nn.SiLU(), shared_layer],
    ]
    layers = [nn.Linear(in_features, width, bias=False)]
    for block in rng.sample(hidden_blocks, 2):
        layers += block
    return nn.Sequential(*layers, nn.Linear(width, out_features))


def build_processes():
    field = VectorField()
    return {
        "module drift": Process(field, lambda t, x: 1.0),
        "method drift": Process(field.compute_half, VectorField()),
        "shared module": Process(field, field),
        "linear": LinearProcess(nn.Parameter(torch.rand(()) + 0.5), nn.Parameter(torch.rand(D_X) + 0.5)),
    }


def build_generators():
    return [
        LearnedGenerator(),
        LearnedGenerator().forward,
        partial(scale_y, nn.Parameter(torch.randn(D_Y))),
        LinearGenerator(kappa=nn.Parameter(torch.rand(D_Y))),
        lambda t, x, y, z: -y,
    ]


def build_parts(structure_seed, weight_seed):
    """Builds a process, a generator and a random subset of the two networks."""
    rng = random.Random(structure_seed)
    torch.manual_seed(weight_seed)
    networks = {
        "y0_net": build_random_network(rng, D_X, D_Y),
        "z_net": build_random_network(rng, D_X + 1, D_Y * D_W),
    }
    network_names = rng.sample(sorted(networks), rng.randint(0, 2))
    parts = {name: networks[name] for name in network_names}
    processes = list(build_processes().values())
    generators = build_generators()
    parts["process"] = processes[structure_seed % len(processes)]
    parts["generator"] = generators[structure_seed % len(generators)]
    return parts


def get_custom_weights(parts):
    model = BSDEGen(CONFIG, **parts)
    prefixes = (*parts, "equation_modules")
    return {name: weight for name, weight in model.named_parameters() if name.startswith(prefixes)}


def assert_same_samples(model, expected_model):
    assert torch.equal(model.sample(5, seed=0), expected_model.sample(5, seed=0))


@pytest.mark.parametrize("seed", range(8))
def test_random_custom_modules_survive_train_save_load_and_resume(tmp_path, seed):
    data = torch.randn(40, D_Y)
    ema_decay = 0.0 if seed % 3 == 0 else 0.9
    optimizer = "adam" if seed % 2 == 0 else "muon"
    settings = make_tiny_settings(steps=3, ema_decay=ema_decay, optimizer=optimizer)
    parts = build_parts(seed, weight_seed=1)
    initial_weights = copy.deepcopy(get_custom_weights(parts))
    model = train(settings, tmp_path / "uninterrupted", QUIET, data=data, **parts)
    assert initial_weights
    for name, weight in get_custom_weights(parts).items():
        has_changed = not torch.equal(weight, initial_weights[name])
        assert has_changed == weight.requires_grad, name

    train(settings.changed(steps=1), tmp_path / "resumed", QUIET, data=data, **build_parts(seed, weight_seed=1))
    train(settings, tmp_path / "resumed", QUIET, data=data, **build_parts(seed, weight_seed=2))
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")

    model.save(tmp_path / "saved.safetensors")
    other_parts = build_parts(seed, weight_seed=3)
    other_weights = copy.deepcopy(get_custom_weights(other_parts))
    loaded = load(tmp_path / "saved.safetensors", **other_parts)
    assert_same_samples(loaded, model)
    assert_same_samples(load(tmp_path / "uninterrupted", **other_parts), model)
    torch.testing.assert_close(get_custom_weights(other_parts), other_weights, rtol=0, atol=0)

    TrainingStep(settings, data, "cpu", **parts)()  # further training must not change the returned model
    assert_same_samples(model, loaded)


def build_closure_parts(kind, layer):
    parts_by_kind = {
        "generator": {"generator": lambda t, x, y, z: layer(x)[:, :D_Y]},
        "late drift": {"process": Process(lambda t, x: layer(x) if t > 0.5 else -x, lambda t, x: 1.0)},
        "diffusion": {"process": Process(lambda t, x: -x, lambda t, x: layer(x))},
        "registered": {
            "y0_net": nn.Sequential(layer, nn.Linear(D_X, D_Y)),
            "generator": lambda t, x, y, z: layer(x)[:, :D_Y],
        },
    }
    return parts_by_kind[kind]


@pytest.mark.parametrize("kind", ["generator", "late drift", "diffusion", "registered"])
def test_closure_over_network_raises_unless_frozen(tmp_path, kind):
    layer = nn.Linear(D_X, D_X)
    parts = build_closure_parts(kind, layer)
    with pytest.raises(ValueError, match="through a closure"):
        train(make_tiny_settings(steps=1), tmp_path / "run", QUIET, data=torch.randn(40, D_Y), **parts)
    with pytest.raises(ValueError, match="through a closure"):
        BSDEGen(CONFIG, **parts).save(tmp_path / "model.safetensors")
    layer.requires_grad_(False)
    model = train(make_tiny_settings(steps=1), tmp_path / "run", QUIET, data=torch.randn(40, D_Y), **parts)
    assert_same_samples(load(tmp_path / "run", **parts), model)


def test_closure_over_trainable_tensor_raises(tmp_path):
    weight = torch.ones(D_Y, requires_grad=True)
    with pytest.raises(ValueError, match="through a closure"):
        BSDEGen(CONFIG, generator=lambda t, x, y, z: weight * y).save(tmp_path / "model.safetensors")


def test_load_rejects_closure_over_copied_module(tmp_path):
    layer = nn.Linear(D_X, D_X).requires_grad_(False)
    parts = build_closure_parts("registered", layer)
    BSDEGen(CONFIG, **parts).save(tmp_path / "model.safetensors")
    layer.requires_grad_()
    with pytest.raises(ValueError, match="through a closure"):
        load(tmp_path / "model.safetensors", **parts)


def remove_equation_tensors(checkpoint_file):
    """Rewrites the checkpoint as earlier releases stored it, and returns its original keys."""
    with safe_open(checkpoint_file, "pt") as file:
        metadata = file.metadata()
    tensors = load_file(checkpoint_file)
    remaining_tensors = {}
    for key, tensor in tensors.items():
        if "equation_modules" not in key and "stationary_root" not in key:
            remaining_tensors[key] = tensor.clone()
    assert len(remaining_tensors) < len(tensors)
    save_file(remaining_tensors, checkpoint_file, metadata)
    return set(tensors)


@pytest.mark.parametrize("kind", ["module drift", "linear"])
def test_run_without_equation_tensors_loads_and_resumes(tmp_path, kind):
    data = torch.randn(40, D_Y)
    checkpoint_file = tmp_path / "checkpoint.safetensors"
    train(make_tiny_settings(steps=1), tmp_path, QUIET, data=data, process=build_processes()[kind])
    original_keys = remove_equation_tensors(checkpoint_file)

    process = build_processes()[kind]
    loaded_process = load(tmp_path, process=process).process
    x0 = torch.randn(4, D_X)
    if kind == "linear":
        assert torch.equal(loaded_process.start(x0), process.start(x0))
    else:
        assert torch.equal(loaded_process.drift(0, x0), process.drift(0, x0))

    train(make_tiny_settings(steps=2), tmp_path, QUIET, data=data, process=process)
    assert set(load_file(checkpoint_file)) == original_keys


def test_assigned_process_replaces_registered_modules():
    model = BSDEGen(CONFIG, process=build_processes()["method drift"])
    model.process = build_processes()["module drift"]
    assert list(model.equation_modules.values()) == [model.process.drift]


@pytest.mark.parametrize("keeps_wrapper", [False, True])
def test_save_accepts_forward_wrapped_by_accelerate(tmp_path, keeps_wrapper):
    model = BSDEGen(CONFIG)
    expected_model = copy.deepcopy(model)
    if keeps_wrapper:
        model._original_forward = model.forward
        model.forward = MethodType(torch.autocast("cpu")(BSDEGen.forward), model)
    else:
        model.forward = MethodType(BSDEGen.forward, model)
    model.save(tmp_path / "model.safetensors")
    assert_same_samples(load(tmp_path / "model.safetensors"), expected_model)
    assert_same_samples(model, expected_model)


def test_save_rejects_other_forward_wrapper(tmp_path):
    model = BSDEGen(CONFIG)
    model.forward = MethodType(wraps(BSDEGen.forward)(lambda *_: None), model)
    with pytest.raises(ValueError, match="methods or hooks"):
        model.save(tmp_path / "model.safetensors")

"""Our step and ResNets against values that the authors' PyTorch code gave in float64.

Their weights and images are seeded noise, named as in torchvision. Each step lists its partners and λs, its
loss before the update, and gradient norms without weight decay.
"""

import json
import zlib
from pathlib import Path

import jax
import numpy as np
import optax

from mitjax.methods.interface import Pairs, Setting
from mitjax.methods.presets import PRESETS
from mitjax.models import torch_layout
from mitjax.models.resnet import ResNet
from mitjax.training import step
from mitjax.training.bundles import Bundling
from mitjax.training.optimizers import sgd

CASES = json.loads(Path(__file__).with_name("reference_steps.json").read_text())["cases"]
MOMENTUM, WEIGHT_DECAY = 0.9, 1e-2


def noise(name, shape):
    return np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)


def initial_value(name, shape):
    if "running" in name:
        return np.full(shape, float(name.endswith("var")))
    if len(shape) > 1:
        return noise(name, shape) / np.sqrt(np.prod(shape[1:]))
    return 0.1 * noise(name, shape) + name.endswith("weight")


def named(tree, name):
    return np.asarray(torch_layout.variables_by_torch_name(tree)[name].get_value())


def deviations(case, devices, dtype="float64", compiler_options=None):
    """The largest error of each kind: relative for losses and gradients, and absolute for the rest.

    The step is written, and its state is held, as `devices.tuning` says.
    """
    model = ResNet(case["backbone"], 10, dtype=dtype)
    variables = torch_layout.variables_by_torch_name(model)
    torch_layout.assign(
        model, {n: initial_value(n, torch_layout.torch_shape(v)).astype(dtype) for n, v in variables.items()}
    )
    labels = np.arange(case["batch_size"])
    images, targets = noise("images", (len(labels), 32, 32, 3)).astype(dtype), np.eye(10, dtype=dtype)[labels]

    preset = PRESETS["mixup_1.0" if case["method"] == "mixup" else case["method"]]
    method = preset.build(Setting(1.0, 0.5, 0.0, labels, 10, len(model.stages), mean_image=None))
    optimizer = sgd(1e-3, MOMENTUM, WEIGHT_DECAY)
    skeleton, weights = step.split_model(model)
    state = step.initial_state(weights, optimizer, seed=0)
    bundling = Bundling(state, for_gpu=devices.tuning.for_gpu)
    update = step.make_update(skeleton, optimizer, method, devices.tuning)

    def advance(held, pairs, lambdas):
        state, loss = update(bundling.unpack(held), pairs, lambdas)
        return bundling.pack(state), loss

    program = devices.with_options(devices.map(advance, donate_state=True), compiler_options)
    errors = {"loss": [], "gradients": []}
    for expected in case["steps"]:
        partner = expected.get("partner", labels)
        pairs = jax.tree.map(devices.share, Pairs(images, images[partner], targets, targets[partner]))
        lambdas = devices.replicate(np.array(expected.get("lambdas", expected.get("lambda", 0)), dtype))
        held, loss = devices.fetch(
            program(devices.replicate(bundling.pack(state)), devices.put(pairs), lambdas)
        )
        before, state = state, bundling.unpack(held)
        errors["loss"].append(loss / expected["loss"] - 1)
        for name, norm in expected["gradient_norms"].items():
            old, new = (named(optax.tree.get(s.optimizer, "trace"), name) for s in (before, state))
            gradient = new - MOMENTUM * old - WEIGHT_DECAY * named(before.params, name)
            errors["gradients"].append(np.linalg.norm(gradient) / norm - 1)

    running_mean = named(state.statistics, "bn1.running_mean")
    errors["statistics"] = running_mean[:4] - case["final_bn1_running_mean_head"]
    logits = jax.jit(lambda s: skeleton.for_evaluation(s.params, s.statistics)(images[:1]))(state)
    errors["logits"] = np.asarray(logits[0]) - case["final_eval_logits_first_image"]
    return {kind: float(np.abs(found).max()) for kind, found in errors.items()}

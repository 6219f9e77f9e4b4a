"""Mixup Inference in Training: mix each pair twice, decouple the outputs, and train on the true labels."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from mitjax.errors import UserError
from mitjax.methods import pairing
from mitjax.methods.interface import Method, Pair, Pairs, Setting, cross_entropy
from mitjax.methods.lambdas import check_lambda_settings, sample_lambdas
from mitjax.methods.mixing import Stage, mit_forward
from mitjax.methods.stacked import Stackable, chain, stacked_mit_forward


def mit_l(setting: Setting) -> Method:
    """MIT-L: one round, from the inputs to the logits."""
    return _mit(setting, pairing.random_partners, every_stage=False)


def mit_a(setting: Setting) -> Method:
    """MIT-A: a round with fresh λs around every stage."""
    return _mit(setting, pairing.random_partners, every_stage=True)


def mit_a_paired(setting: Setting) -> Method:
    """MIT-A on B/2 disjoint pairs, so that a step runs B images through the network and not 2·B."""
    return _mit(setting, pairing.disjoint_pairs, every_stage=True)


def _mit(setting: Setting, pair: Pair, *, every_stage: bool) -> Method:
    check_lambda_settings(setting.alpha, setting.margin)
    if every_stage and setting.num_stages < 2:
        raise UserError(
            "MIT-A mixes around each stage, and this model has no stages. "
            "Give it `stages`, a sequence of two or more callables, or use the preset mit_l."
        )

    def draw(key: jax.Array) -> jax.Array:
        keys = jax.random.split(key, setting.num_stages if every_stage else 1)
        return jnp.stack(jax.vmap(lambda key: sample_lambdas(key, setting.alpha, setting.margin))(keys), 1)

    def loss(stages: Sequence[Stage], pairs: Pairs, lambdas: jax.Array) -> jax.Array:
        groups = stages if every_stage else [chain(stages)]
        stackable = [group for group in groups if isinstance(group, Stackable)]
        if len(stackable) == len(groups):
            ya, yb = stacked_mit_forward(stackable, pairs.a, pairs.b, lambdas)
        else:
            ya, yb = mit_forward(groups, pairs.a, pairs.b, lambdas)
        return cross_entropy(jnp.concatenate([ya, yb]), jnp.concatenate([pairs.ya, pairs.yb]))

    return Method(pair, loss, draw)

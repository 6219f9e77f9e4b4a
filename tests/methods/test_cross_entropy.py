import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx

import mitjax


def test_a_masked_class_leaves_the_loss_and_its_gradient_finite():
    logits, targets = jnp.array([[0, 0, -jnp.inf]]), jnp.array([[1.0, 0, 0]])
    loss, gradient = jax.value_and_grad(mitjax.cross_entropy)(logits, targets)
    assert loss == approx(np.log(2))
    np.testing.assert_allclose(gradient, [[-0.5, 0.5, 0]])


@pytest.mark.parametrize("targets", [[0, 1, 2], [[0], [1], [2]], np.eye(3), np.eye(3, dtype=int)])
def test_integer_labels_equal_their_one_hot_rows(targets):
    loss = jax.jit(mitjax.cross_entropy)(2 * jnp.eye(3), jnp.array(targets))
    assert loss == approx(np.log(1 + 2 * np.exp(-2)), rel=1e-5)


def test_targets_that_cannot_be_meant():
    assert np.isnan(mitjax.cross_entropy(jnp.eye(3), jnp.array([0, 1, 3])))
    with pytest.raises(ValueError, match="one integer label for each row"):
        mitjax.cross_entropy(jnp.zeros((4, 3)), jnp.ones((4, 1)))

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy.integrate import quad
from scipy.optimize import minimize
from scipy.special import expit, softmax
from sklearn.isotonic import IsotonicRegression

from mitjax.calibration import calibrators
from mitjax.calibration.calibrators import CALIBRATORS
from mitjax.calibration.policy import PolicyOptions, fit_policy
from mitjax.calibration.predictions import from_logits
from tests.calibration.helpers import REAL, needs_real_predictions, plain_nll, plain_temperature, simulate

MIXING = np.array([[1, 0.8, 0, 0], [0, 1, 0, -0.6], [0, 0, 1, 0], [0.7, 0, 0, 1]])
FAULTS = {
    "temperature": lambda logits: 3 * logits,
    "vector": lambda logits: logits + np.array([3, 0, 0, -2]),
    "matrix": lambda logits: (logits - logits.mean(axis=1, keepdims=True)) @ MIXING,
}


def calibrated(method, val_logits, val_labels, logits):
    val = from_logits(val_logits, val_labels)
    return CALIBRATORS[method].apply(CALIBRATORS[method].fit(val.gaps, val.labels), logits)


@pytest.mark.parametrize("method", ["vector", "matrix"])
def test_structured_scaling_reaches_the_optimum_of_its_definition(method):
    logits, labels = simulate(400, 3, signal=1.5, sharpness=2)
    logits += [2, 0, -1]
    n, k = logits.shape
    x = np.log(softmax(logits / plain_temperature(logits, labels), axis=1) * n / (n + 1) + 1 / (n + 1) / k)
    bases = [lambda r: (1 - r) ** 2, lambda r: 2 * r * (1 - r), lambda r: r**2]
    curves = [np.vectorize(lambda v, f=f: quad(lambda u: f(np.exp(u / 4)), 0, v)[0])(x) for f in bases]
    mask = np.ones((k, k)) if method == "matrix" else np.eye(k)

    def model(theta):
        return np.tensordot(theta[:3], curves, 1) + theta[3:6] + x @ (theta[6:].reshape(k, k) * mask)

    def objective(theta):
        ridge = np.r_[[0.1] * 3, [k] * k, np.where(np.eye(k), k, k * (k - 1)).ravel()] / n
        return plain_nll(model(theta), labels) + ridge @ (theta - start) ** 2

    start = np.r_[np.ones(3), np.zeros(k + k * k)]
    best = minimize(objective, start, bounds=[(0, None)] * 3 + [(None, None)] * 12, tol=1e-13).x
    assert np.exp(calibrated(method, logits, labels, logits)) == approx(
        softmax(model(best), axis=1), abs=5e-3
    )


@pytest.mark.parametrize("fault", FAULTS)
def test_auto_picks_the_simplest_that_mends_the_fault(fault):
    (val, labels), (test, _) = simulate(3000, seed=1), simulate(3000, seed=2)
    policy = fit_policy(from_logits(FAULTS[fault](val), labels), PolicyOptions("auto"))
    assert policy.method == fault
    assert plain_nll(policy.log_probabilities(FAULTS[fault](test)), labels) < 1.04 * plain_nll(test, labels)


def test_a_tie_goes_to_the_simpler_but_not_to_a_clearly_worse_none():
    noise = np.resize([0.5, -0.5], 100)  # a standard error of 0.05

    def chosen(**nlls):
        return calibrators.Ranking(
            {name: nll + noise * (name == "matrix") for name, nll in nlls.items()}
        ).chosen()

    assert chosen(none=2, temperature=1.04, vector=1.01, matrix=1) == "temperature"
    assert chosen(none=2, temperature=1.06, vector=1.01, matrix=1) == "vector"
    assert chosen(none=1.04, temperature=1.01, matrix=1) == "temperature"
    assert chosen(none=1.011, temperature=1.01, matrix=1) == "none"


def test_auto_ranks_nothing_on_a_few_rows():
    policy = fit_policy(from_logits(*simulate(30, signal=1)), PolicyOptions("auto"))
    assert (policy.method, policy.ranking) == ("temperature", None)
    assert "too few" in policy.warnings[0]
    assert fit_policy(from_logits(*simulate(300, signal=9)), PolicyOptions("auto")).method == "none"


def test_isotonic_follows_scikit_learn_without_reaching_0_or_1():
    random = np.random.default_rng(0)
    score = random.uniform(-4, 4, 20_000)
    truth = 0.5 * expit(6 * (score + 2)) + 0.5 * expit(6 * (score - 2))
    labels, logits = random.random(len(score)) < truth, np.stack([0 * score, score], axis=1)
    ours = np.exp(calibrated("isotonic", logits, labels, logits))[:, 1]
    assert np.abs(ours - IsotonicRegression().fit_transform(score, labels)).mean() < 0.006
    assert np.abs(ours - truth).mean() < 0.01
    assert np.diff(ours[score.argsort()]).min() > -1e-12
    assert 0 < ours.min() < ours.max() < 1


@pytest.mark.parametrize("method", CALIBRATORS)
def test_jit_gives_what_numpy_does(method):
    logits, labels = simulate(500, sharpness=3)
    logits[:5, 1] = -np.inf
    policy = fit_policy(from_logits(logits, labels), PolicyOptions(method))
    traced = jax.jit(policy.log_probabilities)(logits)
    assert np.exp(traced) == approx(np.exp(policy.log_probabilities(logits)), abs=1e-4)


@pytest.mark.parametrize("method", CALIBRATORS)
@settings(max_examples=12)
@given(
    rows=st.sampled_from([1, 2, 7, 200]),
    signal=st.sampled_from([0, 0.1, 2, 30]),
    scale=st.sampled_from([1e-6, 1, 1e6]),
    shift=st.floats(-50, 50),
)
def test_any_rows_give_probabilities_that_ignore_a_shift(method, rows, signal, scale, shift):
    logits, labels = simulate(rows, signal=signal, sharpness=scale)
    policy = fit_policy(from_logits(logits, labels), PolicyOptions(method))
    assert CALIBRATORS[method].is_valid(policy.parameters, 4)
    found = np.exp(policy.log_probabilities(logits))
    assert found.sum(axis=1) == approx(1)
    assert np.exp(policy.log_probabilities(logits + shift * scale)) == approx(found, abs=1e-6)


# Test NLLs of the temperature and of structured matrix scaling, from probmetrics 1.3.0.
PEER = {
    "gpt2_agnews": (1.0989, 0.7004),
    "resnet50_pneumonia": (0.2326, 0.2047),
    "vgg19_cifar10": (0.2421, 0.2303),
    "resnet20_cifar100": (1.1483, 1.1536),
}


@needs_real_predictions
def test_auto_on_real_models_is_no_worse_than_probmetrics():
    found = []
    for name in PEER:
        data = np.load(REAL / f"{name}.npz")
        policy = fit_policy(from_logits(data["val_logits"], data["val_labels"]), PolicyOptions("auto"))
        found.append(plain_nll(policy.log_probabilities(data["test_logits"]), data["test_labels"]))
    temperature, matrix = np.array(list(PEER.values())).T
    assert np.mean(found) <= matrix.mean()
    assert (found <= 1.01 * temperature).all()

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.stats import hypergeom

from mitjax.calibration import subgroups
from mitjax.calibration.assessment import stages_of
from mitjax.calibration.predictions import from_logits
from mitjax.errors import UserError
from mitjax.evaluation.calibrated_model import calibration_report
from tests.calibration.helpers import plain_ece, simulate, splits, words_of


def differing(parts):
    """What differs in each part, a pair of logits and labels."""
    test = from_logits(*map(np.concatenate, zip(*parts, strict=True)))
    members = np.repeat(range(len(parts)), [len(labels) for _, labels in parts])
    return list(map(set, subgroups.differences(test, stages_of(test, None, 15), None, members)))


@given(st.lists(st.tuples(*[st.integers(0, 6)] * 4), min_size=1, max_size=3))
def test_the_p_value_is_that_of_summed_hypergeometrics(tables):
    own, own_misses, others, _ = np.array(tables).T
    rows, all_rows, all_events = own + own_misses, np.sum(tables, axis=1), own + others
    chances = [1.0]
    for n, total, marked in zip(rows, all_rows, all_events, strict=True):
        chances = np.convolve(chances, hypergeom.pmf(range(n + 1), total, marked, n) if n else [1])
    expected = 2 * min(chances[: own.sum() + 1].sum(), chances[own.sum() :].sum())
    assert subgroups._p_value(rows, own, all_rows, all_events) == approx(expected)


def test_only_the_group_that_differs_is_named_and_only_for_what_differs():
    usual = [simulate(rows, seed=rows) for rows in (1, 3, 1500, 2000)]
    harder, surer = simulate(800, signal=1.0), simulate(900, sharpness=4.0)
    assert differing([*usual, harder, surer]) == [*[set()] * 4, {"accuracy"}, {"calibration"}]
    assert differing([usual[-1], harder]) == [set(), {"accuracy"}]


def test_groups_that_are_alike_raise_few_alarms_even_in_a_miscalibrated_model():
    test, random = from_logits(*simulate(600, 2, signal=1.0, sharpness=3.0)), np.random.default_rng(0)
    stages = stages_of(test, None, 15)
    members = np.repeat(range(12), [300, 150, 80, 40, 15, 5, 3, 2, 2, 1, 1, 1])
    alarms = sum(
        any(subgroups.differences(test, stages, None, random.permutation(members))) for _ in range(60)
    )
    assert alarms <= 0.05 * 60


def test_by_gives_each_groups_figures_and_promises(tmp_path):
    data = splits(900, 3)
    logits, labels = data["test_logits"], data["test_labels"]
    site = np.resize(["north", "=south", ""], 900)
    logits[site == "north"] = logits[site == "north", ::-1]
    frame = pd.DataFrame(logits).add_prefix("logit_").assign(label=labels, site=site, code=np.arange(900))
    frame.to_csv(file := tmp_path / "test.csv", index=False)
    asked = {"val": data["val_logits"], "val_labels": data["val_labels"], "calibrator": "temperature"}
    summary = calibration_report(file, by="site", coverage=0.9, max_error=0.2, **asked)
    assert summary["groups"].keys() == {"north", "=south", ""}
    for name, group in summary["groups"].items():
        assert group.keys() - {"differs"} == summary.keys() - {"groups"}
        assert group["ece"] == approx(plain_ece(logits[site == name], labels[site == name]))
        assert set(group["differs"]) == (
            {"accuracy", "calibration", "coverage", "error"} if name == "north" else set()
        )
    coverages = [group["sets"]["coverage"] for group in summary["groups"].values()]
    assert np.mean(coverages) == approx(summary["sets"]["coverage"])
    assert "The group 'north' differs" in words_of(summary) and "(empty)" in words_of(summary)
    with pytest.raises(UserError, match="900 values, and the limit is 500"):
        calibration_report(file, by="code")

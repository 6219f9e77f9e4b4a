"""The first lines about one model: how accurate it is, whether to trust its confidence, and what to do."""

import enum
import math
from collections.abc import Mapping
from typing import Any

from mitjax.calibration.assessment import are_too_few, num_independent
from mitjax.calibration.metrics import AFTER, BEFORE
from mitjax.text import in_a_sentence, percent

Summary = Mapping[str, Any]

# A class is singled out if its ECE is this many times what chance gives.
_CLEARLY_OFF = 3
_BROKEN = " That misses the promise by more than chance."


class Trust(enum.Enum):
    CALIBRATED = "calibrated, as far as these rows show"
    UNKNOWN = "too few rows to tell whether it is calibrated"
    OVER = "overconfident"
    UNDER = "underconfident"
    BOTH = "too sure in some rows and too unsure in others"
    ON_AVERAGE = "calibrated only on average"

    @property
    def is_off(self) -> bool:
        return self not in (Trust.CALIBRATED, Trust.UNKNOWN)


def sentences(summary: Summary, when_sound: str) -> list[str]:
    """A paragraph each. `when_sound` is the next step if nothing needs mending."""
    found = about_accuracy(summary), verdict(summary), about_sets(summary), about_abstention(summary)
    return [text for text in (*found, f"Next: {next_step(summary) or when_sound}") if text]


def last_stage(summary: Summary) -> str:
    return BEFORE if summary["calibrated_ece"] is None else AFTER


def about_accuracy(summary: Summary) -> str:
    stage, accuracy = last_stage(summary), summary["accuracy"]
    low, high = wilson_interval(accuracy, num_independent(summary))
    text = f"Accuracy is {percent(accuracy)} (95% interval: {low:.1%} to {high:.1%})"
    scaled = summary.get(AFTER + "accuracy")
    text += "." if scaled in (None, accuracy) else f", and {percent(scaled)} after scaling."
    if not (present := [each for each in summary.get("classes") or () if each["n_test"]]):
        return text
    commonest = max(present, key=lambda each: each["n_test"])
    if commonest["true_rate"] >= low:
        text += f" Always answering {commonest['name']!r} would score {percent(commonest['true_rate'])}."
    worst = min(present, key=lambda each: (each[stage + "recall"], -each["n_test"]))
    if len(present) > 1 and (recall := worst[stage + "recall"]) < 1:
        found = f"{round(recall * worst['n_test']):,} of its {worst['n_test']:,} rows"
        when = " after scaling" * (scaled not in (None, accuracy))
        text += f" The hardest class is {worst['name']!r}: the model finds {found}{when}."
    return text


def wilson_interval(share: Any, count: Any) -> tuple[Any, Any]:
    """Of 95%. It does not vanish where all rows agree."""
    middle, reach = share * count + 1.92, 1.96 * (count * share * (1 - share) + 0.96) ** 0.5
    return abs(middle - reach) / (count + 3.84), (middle + reach) / (count + 3.84)


def trust(summary: Summary, stage: str) -> Trust:
    floor, high = _chance(summary, stage)
    if _is_above_chance(summary, stage):
        is_lopsided = abs(_excess(summary, stage)) >= (summary[stage + "ece"] - floor) / 2
        if _surprises(summary, stage) or not is_lopsided:
            return Trust.BOTH
        return Trust.OVER if _excess(summary, stage) > 0 else Trust.UNDER
    if _surprises(summary, stage) or _class_that_is_off(summary, stage):
        return Trust.ON_AVERAGE
    return Trust.UNKNOWN if are_too_few(num_independent(summary), high) else Trust.CALIBRATED


def verdict(summary: Summary) -> str:
    if summary["verdict"] is None:
        return "There is no verdict, since the model is untrained."
    before, stage = trust(summary, BEFORE), last_stage(summary)
    opening = {
        Trust.CALIBRATED: "Its confidence can be trusted, as far as these rows show",
        Trust.UNKNOWN: "There are too few rows to tell whether its confidence can be trusted",
    }.get(before, f"Its confidence cannot be taken at its word. The model is {before.value}")
    text = f"{opening}: {_evidence(summary, BEFORE)}"
    if stage == AFTER:
        after = trust(summary, AFTER)
        words = {
            Trust.CALIBRATED: "it is calibrated within chance",
            Trust.UNKNOWN: "the rows are too few to tell",
        }
        said = words.get(after, f"it is {'still ' * (after is before)}{after.value}")
        text += f" After scaling, {said}: {_evidence(summary, AFTER)}"
    if off := _class_that_is_off(summary, stage):
        text += (
            f" The class {off['name']!r} is true in {percent(off['true_rate'])} of the rows, and its "
            f"{'scaled ' * (stage == AFTER)}probability averages {percent(off[stage + 'mean_probability'])}. "
            f"That probability is not calibrated: its ECE is {percent(off[stage + 'ece'])}, where chance "
            f"gives about {percent(off[stage + 'noise_floor'])}."
        )
    return text


def next_step(summary: Summary) -> str:
    """Empty if nothing needs mending."""
    if summary["verdict"] is None:
        return "train it for at least one epoch."
    stage = last_stage(summary)
    state = trust(summary, stage)
    if breaks_a_promise(summary):
        return "hold out validation rows that are like the test rows, and calibrate again."
    if advice := " ".join(summary.get("advice", ())):
        return in_a_sentence(advice)
    if (summary.get("abstention") or {}).get("threshold", 0) is None:
        return "hold out more validation rows, or allow a larger error."
    if _has_a_group_that_is_off(summary):
        return "do not count on the overall figures in a group that differs. Calibrate it on its own rows."
    if _fails_a_class(summary):
        return "if every class matters, use --coverage with --per-class."
    if state is Trust.UNKNOWN:
        return "test it on more labelled rows."
    if stage == BEFORE and not summary.get("calibrator"):
        scores = "save every class's score, and " * (summary["optimal_ece"] is None)
        return f"to fit a calibrator, {scores}give validation rows (--val, or `val_logits`)."
    if stage == AFTER and (state.is_off or _class_that_is_off(summary, stage)):
        best = summary["ranking"][0]["calibrator"] if summary.get("ranking") else "auto"
        other = f"try `mitjax calibrate --calibrator {best}`, or " * (best != summary.get("calibrator"))
        return f"if that gap matters, {other}hold out more validation rows that are like the test rows."
    return ""


def breaks_a_promise(summary: Summary) -> bool:
    return any(not (summary.get(rule) or {}).get("holds", True) for rule in ("sets", "abstention"))


def about_sets(summary: Summary) -> str:
    if not (sets := summary.get("sets")):
        return ""
    scope = "each class's rows" if sets["per_class"] else "the rows"
    text = f"Prediction sets are made to hold the true class in {100 * sets['target']:g}% of {scope}."
    if "coverage" in sets:
        text += (
            f" On the test rows they do in {percent(sets['coverage'])}, with {sets['mean_size']:.2f} classes "
            f"on average.{_BROKEN * (not sets['holds'])}"
        )
    if worst := sets.get("worst_class"):
        text += f" {_worst_class(sets)}: they hold it in {percent(1 - worst['misses'] / worst['n'])} of its"
        text += f" {worst['n']:,} rows."
    return text + " To keep the promise for every class, add --per-class." * (not sets["per_class"])


def about_abstention(summary: Summary) -> str:
    if not (rule := summary.get("abstention")):
        return ""
    bound = f"at most {100 * rule['max_error']:g}%"
    if rule["threshold"] is None:
        return f"No threshold guarantees an error of {bound}, so every row is deferred."
    text = (
        f"Accept a row if its scaled confidence is at least {_threshold(rule['threshold'])}, and defer the "
        f"rest. With {rule['confidence']:.0%} confidence, {bound} of the accepted rows are then wrong."
    )
    if "accepted" in rule:
        errors = "" if rule["error"] is None else f", and {percent(rule['error'])} of those are wrong"
        text += f" It accepts {percent(rule['accepted'])} of the test rows{errors}."
        text += _BROKEN * (not rule["holds"])
    if (worst := rule.get("worst_class")) and worst["misses"]:
        share = worst["misses"] / worst["n"]
        text += f" {_worst_class(rule)}: {percent(share)} of its {worst['n']:,} accepted rows are wrong."
        if share > rule["max_error"] and not (summary["sets"] or {}).get("per_class"):
            text += " For a promise that holds in every class, use --coverage with --per-class."
    return text


def _worst_class(promise: Mapping[str, Any]) -> str:
    opening = "The" if "holds" in promise else "In the rows that fitted it, the"
    return f"{opening} worst class is {promise['worst_class']['name']!r}"


def _fails_a_class(summary: Summary) -> bool:
    """Whether a promise that is made on average clearly fails in some class."""
    sets, rule = (summary.get(key) or {} for key in ("sets", "abstention"))
    allowed = (sets, 1 - sets.get("target", 0)), (rule, rule.get("max_error", 1))
    return not sets.get("per_class") and any(
        wilson_interval(worst["misses"] / worst["n"], worst["n"])[0] > 2 * share
        for promise, share in allowed
        if (worst := promise.get("worst_class"))
    )


def _has_a_group_that_is_off(summary: Summary) -> bool:
    """One that is only harder needs no calibrator of its own."""
    return any(group["differs"].keys() - {"accuracy"} for group in (summary.get("groups") or {}).values())


def _evidence(summary: Summary, stage: str) -> str:
    ece, high = summary[stage + "ece"], _chance(summary, stage)[1]
    text = f"ECE is {percent(ece)}, and chance alone gives up to {percent(high)}."
    for gap in _surprises(summary, stage):
        answer = "" if gap["predicted"] is None else f" {gap['predicted']!r}"
        text += (
            f" Where it answers{answer} with about {gap['confidence']:.0%} confidence, it is right in "
            f"{gap['accuracy']:.0%} of {gap['n']:,} rows."
        )
    return text


def _chance(summary: Summary, stage: str) -> tuple[float, float]:
    """The noise floor, and the high end of its range."""
    prefix = "unscaled_" * (stage == BEFORE)
    return summary[prefix + "noise_floor"], summary[prefix + "noise_range"][1]


def _is_above_chance(summary: Summary, stage: str) -> bool:
    return summary[stage + "ece"] > _chance(summary, stage)[1] + 1e-9


def _excess(summary: Summary, stage: str) -> float:
    # Early runs stored no calibrated accuracy, since a temperature cannot change it.
    return summary[stage + "mean_confidence"] - summary.get(stage + "accuracy", summary["accuracy"])


def _surprises(summary: Summary, stage: str) -> list[Mapping[str, Any]]:
    """The clear gaps that the averages do not tell of."""
    lean = _excess(summary, stage) * _is_above_chance(summary, stage)
    gaps = summary.get(stage + "worst_gaps") or ()
    return [gap for gap in gaps if (gap["confidence"] - gap["accuracy"]) * lean <= 0]


def _class_that_is_off(summary: Summary, stage: str) -> Mapping[str, Any] | None:
    """Of two classes, the positive one, and else the one furthest off; if chance cannot explain it."""
    if not summary.get("classes"):
        return None
    ece, floor = stage + "ece", stage + "noise_floor"
    chosen = summary["positive_class"] or max(
        summary["classes"], key=lambda each: each[ece] - _CLEARLY_OFF * each[floor]
    )
    # One row more allows for a class with so few rows that its floor is nearly 0.
    return chosen if chosen[ece] > _CLEARLY_OFF * (chosen[floor] + 1 / summary["n_test"]) else None


def _threshold(value: float) -> str:
    """With enough digits to tell it from 1."""
    return f"{value:.{max(4, 2 - math.floor(math.log10(max(1 - value, 1e-14))))}f}"

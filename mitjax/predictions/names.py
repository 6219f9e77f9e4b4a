"""The names that people give to columns, arrays and classes."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mitjax.predictions.kinds import LOGITS, PROBABILITIES
from mitjax.predictions.sheet import clean


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The first set that a file uses holds its label: beside `true_label`, `label` is the prediction.
LABEL_RANKS = (
    _set("truelabel truelabels trueclass ytrue truth groundtruth gt gtlabel actual actuallabel actualclass")
    | _set("gold goldlabel observed obs"),
    _set("label labels target targets class labelid labelids classid labelindex classindex"),
    _set("true y"),
)
LABELS = frozenset().union(*LABEL_RANKS)
PREDICTED = _set("pred preds predlabel predlabels predclass predicted prediction predictions ypred ypreds")
PREDICTED |= _set("predictedlabel predictedlabels predictedclass predictionlabel yhat top1 argmax")
NEGATIONS = _set("neg negative no non not false")
# Fractions that are often saved beside predictions, and are no class's score.
NOT_SCORES = _set("weight weights loss entropy uncertainty threshold value pvalue")
# `prob_true` may be the probability of each row's own label.
OF_THE_LABEL = _set("true correct label target truth gt gold actual")
SPLITS = {"test": "test", **dict.fromkeys(_set("val valid validation dev calib calibration"), "val")}
_IDS = _set("uid uuid file filepath path image img sample example rowid imageid sampleid exampleid")
_WEIGHT = (
    r"(sample|sampling|instance|example|row|case|obs|observation|event|class|survey|design|importance|ipw?"
    r"|freq|frequency|[apf])?(weights?|wts?|wgt|w|counts?)|freq|frequency|ipw"
)
_KINDS = {
    **dict.fromkeys(_set("logit logits logodds logprob logprobs logproba logprobabilities"), LOGITS),
    **dict.fromkeys(_set("probabilities probability probs prob proba probas p softmax"), PROBABILITIES),
    **dict.fromkeys(_set("score scores output outputs oof pred preds prediction predictions yhat"), ""),
    **dict.fromkeys(_set("confidence confidences conf"), ""),
}
_WORD = "|".join(sorted(_KINDS.keys() | _set("y predict predicted class max top top1"), reverse=True))
# One of those words, with only more of them after it: `predictionscore` does not start with `predictions`.
_SCORE_WORDS = re.compile(f"(?:{_WORD})(?=(?:{_WORD})*$)")
_CUTS = re.compile(r"[\s_.:]+|(?<![\s_.:])-|[(\[](y=)?|(?<=[a-z])(?=[A-Z])|(?<=[a-zA-Z])(?=\d)")


class Classes:
    """Finds a class as it is spelled or, if that leaves no doubt, in another spelling or letter case."""

    def __init__(self, classes: Iterable[str]) -> None:
        self._exact = {clean(name): index for index, name in enumerate(classes)}
        self._loose: dict[str, int | None] = {}
        for name, index in self._exact.items():
            form = canonical(name).casefold()
            self._loose[form] = None if form in self._loose else index

    def __contains__(self, text: str) -> bool:
        return self.index(text) is not None

    def index(self, text: str) -> int | None:
        return self._exact.get(clean(text), self._loose.get(canonical(clean(text)).casefold()))

    def indices(self, texts: Iterable[str]) -> set[int]:
        return {index for index in map(self.index, texts) if index is not None}

    def order_of(self, wanted: Sequence[str]) -> list[int] | None:
        """Where each of those stands here, if all do."""
        found = [index for index in map(self.index, wanted) if index is not None]
        return found if len(set(found)) == len(wanted) else None


class ParsedName(NamedTuple):
    """`y_prob_cat` has the stem `yprob` and the rest `cat`; `V3` has `v` and `3`; `cat` has only a rest."""

    stem: str
    rest: str
    kind: str | None = None  # "" for a score of either kind, and None for a name that is no score's

    @property
    def is_plain(self) -> bool:
        return self.kind is not None and not self.rest

    @property
    def is_log_probability(self) -> bool:
        return "logprob" in self.stem

    @property
    def is_top(self) -> bool:
        """Whether it is named as the predicted class's confidence."""
        return not self.rest and re.search("conf|max|top|^predictionscore$", self.stem) is not None


@functools.lru_cache(2**16)
def parse(name: str, classes: Classes | None = None) -> ParsedName:
    classes, bare = classes or Classes([]), name.strip(" .%")
    if is_integer(number := canonical(name.replace("_", "!"))) and name[-1].isdecimal():
        return ParsedName("", number)
    if name in classes:
        return ParsedName("", name)
    # A class that is known comes first, for in `prob_y` or `prob_class_1` it looks like a part of the stem.
    halves, exact = _halves(bare), name.partition("_")[::2]
    known = [(stem, rest) for stem, rest in (exact, *halves) if rest and rest in classes]
    swapped = [(stem, rest) for rest, stem in halves]  # as in `cat_prob`
    for stem, rest in [*known, (bare, ""), *reversed(halves), *swapped]:
        if (kind := _kind_of(key(stem))) is not None:
            return ParsedName(key(stem), rest, kind)
    for stem, rest in known:  # as in Kaggle's `Status_C`
        if not is_integer(rest):
            return ParsedName(key(stem), rest)
    numbered = re.fullmatch(r"(\D+?)(\d{1,4})\W*", name)
    return ParsedName(key(numbered[1]), str(int(numbered[2]))) if numbered else ParsedName("", name)


def _halves(name: str) -> list[tuple[str, str]]:
    """Each way to cut a name in two: at punctuation, a bracket, a capital or a number."""
    return [
        (name[: cut.start()], name[cut.end() : -1 if cut[0].startswith(("(", "[")) else None])
        for cut in _CUTS.finditer(name[:80])
    ]


def _kind_of(stem: str) -> str | None:
    """As `ParsedName.kind`, for a stem that is made of the words for scores and nothing else."""
    found = _SCORE_WORDS.findall(stem[:80])
    kinds = {_KINDS[word] for word in found if word in _KINDS} if "".join(found) == stem else set()
    return next((kind for kind in (LOGITS, PROBABILITIES, "") if kind in kinds), None)


def canonical(label: str) -> str:
    """One spelling for the class 1, 1.0, 1,0, TRUE and Hugging Face's LABEL_1."""
    try:
        number = float(label.removeprefix("LABEL_").replace(",", ".").replace("−", "-").replace("_", "!"))
    except ValueError:
        return {"false": "0", "true": "1"}.get(label.casefold(), label)
    return str(int(number)) if number.is_integer() and abs(number) < 2**53 else label


def no_and_yes(classes: Iterable[str]) -> list[str] | None:
    """Two classes in their natural order, if they have one."""
    pair = sorted(classes, key=str.casefold)
    if set(pair) <= {"0", "1"}:
        return ["0", "1"]
    return pair if " ".join(pair).casefold() in ("no yes", "n y", "negative positive", "neg pos") else None


def numbers(count: int, start: int = 0) -> list[str]:
    return list(map(str, range(start, start + count)))


def is_integer(text: str) -> bool:
    return re.fullmatch(r"-?[0-9]{1,18}", text) is not None


@functools.lru_cache(2**16)
def words(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", clean(name)).casefold()))


def key(name: str, between: str = "") -> str:
    """`True Label`, `true_label` and R's `true.label` are one name, and so are `y_test` and `y`."""
    return between.join(word for word in words(name) if word not in SPLITS or len(words(name)) == 1)


def is_index(name: str) -> bool:
    """Whether it is what pandas or R call the numbers that they give to rows."""
    return re.fullmatch(r"|index|idx|row|rownames|(index)?level0|unnamed\d+", key(name)) is not None


def is_weight(name: str) -> bool:
    """`sample_weight` says how much a row counts, and `birth_weight` does not."""
    return re.fullmatch(_WEIGHT, key(name)) is not None


def is_id(name: str) -> bool:
    parts = set(words(name))
    is_about_classes = parts & {"label", "class", "target", "pred", "predicted", "true"}
    return not is_about_classes and (key(name).removesuffix("name") in _IDS or bool(parts & {"id", "ids"}))

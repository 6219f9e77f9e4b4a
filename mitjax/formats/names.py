"""The names that people give to columns and arrays."""

import re
import unicodedata

from mitjax.formats.raw import LOGITS, PROBABILITIES


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Where both kinds occur, as in `true_label, label`, the plain name may be the prediction's.
TRUE_LABELS = _words(
    "truelabel truelabels trueclass ytrue true truth groundtruth gt gtlabel actual actuallabel actualclass "
    "gold goldlabel observed obs"
)
PLAIN_LABELS = _words("label labels target targets y class labelid classid labelindex classindex ytest yval")
LABELS = TRUE_LABELS | PLAIN_LABELS
PREDICTED = _words(
    "pred preds predlabel predlabels predclass predicted prediction predictions predictedlabel "
    "predictedlabels predictedclass ypred yhat top1 argmax"
)
CONFIDENCES = _words("confidence confidences conf maxprob maxprobability topprob top1prob top1confidence")
ROW_NAMES = _words(
    "index idx id row rowid rownames level0 sample sampleid example exampleid image imageid"
) | {""}

# The kind of score that each name stands for, if it says.
SCORES: dict[str, str | None] = {
    **dict.fromkeys(_words("logit logits ylogit ylogits logodds logprob logprobs logprobabilities"), LOGITS),
    **dict.fromkeys(
        _words("probabilities probability probs prob proba probas p yprob yproba predprob predproba softmax"),
        PROBABILITIES,
    ),
    **dict.fromkeys(_words("score scores yscore output outputs"), None),
}

SPLITS = {"test": "test", **dict.fromkeys(_words("val valid validation dev calib calibration"), "val")}


def key(name: str) -> str:
    """`True Label`, `true_label` and R's `true.label` are one name."""
    return re.sub(r"[\W_]+", "", clean(name).casefold())


def clean(text: str) -> str:
    """Evens out what looks the same: composed accents, no-break spaces and padding."""
    return text.strip() if text.isascii() else unicodedata.normalize("NFKC", text).strip()


def is_row_name(name: str) -> bool:
    return key(name) in ROW_NAMES or re.fullmatch(r"unnamed\d+", key(name)) is not None

"""What about its data would make a run's results mislead."""

import numpy as np

from mitjax.data.image_list import FEWEST_LEVELS
from mitjax.data.splits import Collection, Dataset, Split
from mitjax.errors import Caveat
from mitjax.text import one_line

MIN_VAL_SIZE = 100
_EXAMPLES = 3
SHIFTED_FREQUENCIES = (
    "data.balanced drew all classes equally often, so the model overrates any that are rare, and no "
    "temperature can mend that."
)


def find_caveats(data: Collection, dataset: Dataset, has_folds: bool) -> list[Caveat]:
    """Of one's own images. Only the splits of a released run can share any."""
    of_test = _overlap(dataset.train, dataset.test, "test", "The test figures will look too good")
    outcome = "The scaled model will be overconfident"
    of_val = [] if has_folds else _overlap(dataset.train, dataset.val, "validation", outcome)
    if (count := len(np.unique(_originals(dataset.val)))) < MIN_VAL_SIZE:
        outcome = "the confidences may be far off" if count else "the confidences stay unscaled"
        folds = "set data.folds=5, which validates on every image outside the test split, or " * (
            not has_folds
        )
        of_val.append(
            f"The validation set of {count} {'distinct ' * (count < len(dataset.val))}images is too small to "
            f"fit a temperature, so {outcome}. Use {MIN_VAL_SIZE} or more: {folds}add images."
        )
    return [
        *(
            Caveat(text, affects_predictions=False)
            for text in (*(data.warnings or _darkness(dataset.train)), *of_test)
        ),
        *(Caveat(text, of_validation=True) for text in of_val),
    ]


def balancing_caveat(dataset: Dataset) -> Caveat:
    """Balancing adds −log(frequency) to a class's logit. Vector scaling has a bias that can take it off."""
    text = (
        f"{SHIFTED_FREQUENCIES} To return to the class frequencies of the validation images, use the "
        "calibrator from `mitjax calibrate RUN --calibrator vector --save calibrator.json`."
    )
    classes = len(dataset.class_names)
    train, val = (np.bincount(each.labels, minlength=classes) for each in (dataset.train, dataset.val))
    if np.ptp(val) <= 1 and train.max() >= 2 * train.min():
        text += " It needs validation images with the real frequencies, and this run's classes are even."
    return Caveat(text)


def _darkness(train: Split) -> list[str]:
    """Catches dim images of the kinds whose levels `levels` cannot see, such as colour JPEG 2000."""
    if any(chunk.max() > FEWEST_LEVELS for chunk in train.chunks()):
        return []
    return [
        f"The training images are nearly black: no pixel is above {FEWEST_LEVELS} of 255. "
        "Scale them to the full range of their files, or save them with 8 bits."
    ]


def _overlap(train: Split, held_out: Split, title: str, outcome: str) -> list[str]:
    seen, originals = _originals(train), _originals(held_out)
    twins = np.flatnonzero(np.isin(originals, seen))
    if not twins.size:
        return []
    train_names, held_out_names = train.names(), held_out.names()
    pairs = [
        f"{held_out_names[twin]} = {train_names[np.argmax(seen == originals[twin])]}"
        for twin in twins[:_EXAMPLES]
    ]
    return [
        f"{len(twins):,} of the {len(held_out):,} {title} images repeat training images, such as "
        f"{one_line('; '.join(pairs))}. {outcome}. A new run, in another --workdir, keeps copies together."
    ]


def _originals(split: Split) -> np.ndarray:
    assert split.originals is not None
    return split.originals

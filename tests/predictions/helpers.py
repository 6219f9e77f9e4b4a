from mitjax.predictions.new_scores import ScoreFormat
from mitjax.predictions.question import Hints
from mitjax.predictions.reader import load_scores


def new_scores(source, count=2, names=None, kind="probabilities", lone_class=None):
    """As a calibrator reads them that has recorded no columns."""
    return load_scores(
        source, Hints(), ScoreFormat(kind, len(names) if names else count, names, 1e-12, lone_class)
    )

"""What 400 photos, a frozen DINOv2 and five folds can promise, over many draws of the photos.

    python benchmarks/few_photos.py promises features.npz --images PHOTOS    # needs thousands of photos
    python benchmarks/few_photos.py other features.npz --images PHOTOS       # needs about 100 classes

The features of --images are computed once, and kept in the first file. Each trial draws 400 photos, of which
320 lie outside the test split. It trains the heads as a run does, with its folds, batches, recipe and
optimiser, and judges the served one on the photos that were not drawn.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax

import mitjax
from mitjax.calibration.policy import Policy, PolicyOptions, fit_policy
from mitjax.calibration.predictions import from_logits
from mitjax.data.augmentation import Preprocessing
from mitjax.data.batches import Batches
from mitjax.data.datasets import load_dataset
from mitjax.data.folds import draw_folds
from mitjax.data.splits import Split
from mitjax.methods.interface import cross_entropy, forward
from mitjax.methods.pairing import no_partners
from mitjax.models.catalogue import NETWORKS
from mitjax.training.optimizers import make_optimizer, make_schedule

WEIGHTS, PHOTOS, TRAINED, FOLDS = "facebook/dinov2-small", 400, 320, 5
COVERAGE, MAX_ERRORS = 0.9, (0.05, 0.1, 0.2)
KNOWN_CLASSES, OTHER_PHOTOS, OTHER_KINDS = 15, 80, (0, 5, 40)


def save_features(images: str, size: int, file: Path) -> None:
    config = mitjax.load_config("configs/custom.py", {"data.path": images, "data.image_size": size})
    dataset, model = load_dataset(config.data), mitjax.load_pretrained(WEIGHTS)
    normalize = Preprocessing((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)).normalize
    body = jax.jit(lambda x: model.condense_for_head(forward(model.stages[:-1], normalize(x))))
    splits = dataset.train, dataset.val, dataset.test
    features = np.concatenate([body(chunk) for split in splits for chunk in split.chunks()])
    labels = np.concatenate([split.labels for split in splits])
    np.savez(file, features=features.reshape(len(labels), -1), labels=labels)


class Heads:
    """Trains the folds' heads and the served one, each in one call."""

    def __init__(self, num_classes: int) -> None:
        config = self._config = mitjax.load_config("configs/custom.py:erm")
        config.update_from_flattened_dict(NETWORKS["dinov2"].recipes.frozen.choices(config, TRAINED, 98))
        self._steps = config.num_epochs * (TRAINED // config.batch_size)
        optimizer = make_optimizer(config, make_schedule(config, self._steps))

        def fit(features: jax.Array, labels: jax.Array, batches: jax.Array) -> dict[str, jax.Array]:
            def step(carry: tuple, rows: jax.Array) -> tuple[tuple, None]:
                head, state = carry
                slope = jax.grad(lambda head: cross_entropy(logits_of(head, features[rows]), labels[rows]))
                updates, state = optimizer.update(slope(head), state, head)
                return (optax.apply_updates(head, updates), state), None

            shapes = {"kernel": (features.shape[1], num_classes), "bias": (num_classes,)}
            head = {name: jax.numpy.zeros(shape) for name, shape in shapes.items()}
            return jax.lax.scan(step, (head, optimizer.init(head)), batches)[0][0]

        self._fit = jax.jit(fit)

    def train(self, features: np.ndarray, labels: np.ndarray, seed: int) -> tuple[np.ndarray, dict]:
        """The out-of-fold logits, and the served head."""

        def head_of(among: np.ndarray) -> dict[str, np.ndarray]:
            split = Split(features, np.arange(TRAINED), labels)
            batches = Batches(split, no_partners, self._config.batch_size, seed, among=among)
            rows = np.stack([batches.pairing(step).rows for step in range(self._steps)])
            return jax.device_get(self._fit(features, labels, rows))

        served, folds = head_of(np.arange(TRAINED)), draw_folds(labels, np.arange(TRAINED), FOLDS, seed)
        logits = logits_of(served, features)
        for fold in range(FOLDS):
            logits[folds == fold] = logits_of(head_of(np.flatnonzero(folds != fold)), features[folds == fold])
        return logits, served


def logits_of(head: dict, features: np.ndarray) -> np.ndarray:
    return features @ head["kernel"] + head["bias"]


def probabilities_of(policy: Policy, head: dict, features: np.ndarray) -> np.ndarray:
    return np.exp(policy.log_probabilities(logits_of(head, features).astype(float)))


def promises(features: np.ndarray, labels: np.ndarray, seeds: range) -> None:
    """The largest class is five times as common as the smallest, among the fresh photos too."""
    sizes = np.bincount(labels)
    heads, trials = Heads(len(sizes)), []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        shares = rng.permutation(np.geomspace(1, 5, len(sizes)))
        counts = rng.multinomial(TRAINED, shares / shares.sum())
        members = [rng.permutation(np.flatnonzero(labels == label)) for label in range(len(sizes))]
        drawn = np.concatenate([each[:count] for each, count in zip(members, counts, strict=True)])
        fresh = np.delete(np.arange(len(labels)), drawn)
        truth, weights = labels[fresh], (shares / (sizes - counts))[labels[fresh]] / shares.sum()
        logits, served = heads.train(features[drawn], labels[drawn], seed)
        val, figures = from_logits(logits, labels[drawn]), []
        for max_error in MAX_ERRORS:
            policy = fit_policy(val, PolicyOptions(coverage=COVERAGE, max_error=max_error))
            probabilities = probabilities_of(policy, served, features[fresh])
            is_wrong = probabilities.argmax(1) != truth
            accepted = weights * policy.accept_rule.accepts(probabilities.max(1))
            figures += [accepted @ is_wrong > max_error * accepted.sum(), not accepted.any(), accepted.sum()]
        covered = weights @ policy.set_rule.sets(probabilities)[np.arange(len(truth)), truth]
        trials.append([val.correct.mean(), 1 - weights @ is_wrong, covered, *figures])

    of_folds, accuracy, covered, *figures = np.mean(trials, 0)
    error = 100 * np.std(trials, 0)[2] / np.sqrt(len(seeds))
    print(f"{len(seeds)} trials. Accuracy: {of_folds:.1%} out of fold, and {accuracy:.1%} as served.")
    print(f"Sets for a coverage of {COVERAGE:.0%} cover {covered:.2%} ± {error:.2f}.\n")
    print("| --max-error | The bound fails | All deferred | Accepted |\n" + "| --- " * 4 + "|")
    for max_error, row in zip(MAX_ERRORS, np.reshape(figures, (-1, 3)), strict=True):
        print(f"| {max_error} | " + " | ".join(f"{value:.1%}" for value in row) + " |")


def other(features: np.ndarray, labels: np.ndarray, seeds: range) -> None:
    """Some of the remaining classes give the "other" photos, and the last ones are never seen.

    A stricter threshold stops unknown photos too. In brackets is one that stops as many of the known.
    """
    plain, with_other, trials = Heads(KNOWN_CLASSES), Heads(KNOWN_CLASSES + 1), []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        order = rng.permutation(len(labels))
        ranks, pool = rng.permutation(labels.max() + 1)[labels[order]], features[order]
        known, never_seen = np.flatnonzero(ranks < KNOWN_CLASSES), ranks >= KNOWN_CLASSES + max(OTHER_KINDS)
        figures, unaided = [], None
        for kinds in OTHER_KINDS:
            others = np.flatnonzero((ranks >= KNOWN_CLASSES) & (ranks < KNOWN_CLASSES + kinds))
            count = OTHER_PHOTOS * TRAINED // PHOTOS if kinds else 0
            drawn = np.concatenate([known[: TRAINED - count], others[:count]])
            given = np.minimum(ranks[drawn], KNOWN_CLASSES)
            logits, served = (with_other if kinds else plain).train(pool[drawn], given, seed)
            policy = fit_policy(from_logits(logits, given), PolicyOptions(max_error=0.2))
            found = probabilities_of(policy, served, pool)
            named = policy.accept_rule.accepts(found.max(1)) & (found.argmax(1) < KNOWN_CLASSES)
            unaided = found.max(1) if unaided is None else unaided
            share = named[known[TRAINED:]].mean()
            strict = unaided >= np.quantile(unaided[known[TRAINED:]], 1 - share)
            strangers = others[count:] if kinds else never_seen, never_seen
            figures.append([share, *(each[rows].mean() for rows in strangers for each in (named, strict))])
        trials.append(figures)
    print(f"{len(seeds)} trials. The share of photos that are accepted as one of the known classes:\n")
    print('| Kinds in "other" | Known | Of those kinds | Of kinds never seen |\n' + "| --- " * 4 + "|")
    for kinds, row in zip(OTHER_KINDS, np.mean(trials, 0), strict=True):
        print("| {} | {:.0%} | {:.0%} ({:.0%}) | {:.0%} ({:.0%}) |".format(kinds, *row))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("question", choices=["promises", "other"])
    parser.add_argument("features", type=Path)
    parser.add_argument("--images", help="anything that data.path takes")
    parser.add_argument("--size", type=int, default=98)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    if args.images:
        save_features(args.images, args.size, args.features)
    with np.load(args.features) as kept:
        seeds = range(args.first_seed, args.first_seed + args.trials)
        (promises if args.question == "promises" else other)(kept["features"], kept["labels"], seeds)


if __name__ == "__main__":
    main()

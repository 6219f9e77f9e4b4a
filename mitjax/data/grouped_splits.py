"""The splits of one's own images. A group is a picture with its copies, joined by `data.group_column`.

A group lies in one split. Its place follows from a hash of its content, so it outlasts changes to others.
"""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from mitjax.data import copies, splits
from mitjax.data.lineage import Lineage
from mitjax.data.splits import Collection, Dataset, Split
from mitjax.errors import Caveat, UserError
from mitjax.text import one_line

_EXAMPLES, _MOST_NAMED = 3, 10
# Fewer than this are refused, if they are also less than half of what there was.
_FEWEST_REMAINING = 10
_TITLES = {"train": "training", "val": "validation", "test": "test"}


def split(
    data: Collection, keys: ConfigDict, parent: Lineage | None, *, recipe_val_size: int, tests_on_val: bool
) -> Dataset:
    """`keys` are the config's `data`. With folds, validation gets all training images that it may have."""
    groups = _Groups(data, keys.split_seed, parent)
    given = splits.with_test(groups.stored, tests_on_val)
    train, val, test = given["train"], given.get("val"), given.get("test")

    caveats = [*groups.doubts, *_two_labels(list(groups.stored.values()), data.class_names)]
    if test:
        test = without_inherited(test, "test", groups.is_inherited[test.groups], caveats)
    if val:
        val = without_inherited(val, "val", groups.is_inherited[val.groups], caveats)
    if val and test:
        val = _without_repeats(val, "val", test, "test", caveats)
    for name, held_out in (("test", test), ("val", val)):
        if held_out:
            train = _without_repeats(train, "train", held_out, name, caveats)

    if test is None:
        train, test = groups.draw(train, math.ceil(splits.TEST_SHARE * len(train)), "test")
    if val is not None:
        val = groups.limit(val, keys.val_size, "data.val_size")
    elif not keys.folds:
        train, val = groups.draw(train, splits.size_of_val(keys.val_size, recipe_val_size, len(train)), "val")
    train = groups.limit(train, keys.train_limit, "data.train_limit")
    test = groups.limit(test, keys.test_limit, "data.test_limit")
    if val is None:
        val = train.without(np.flatnonzero(groups.is_inherited[train.groups]))
        if len(val) < len(train) and len(np.unique(_groups(val))) < keys.folds:
            raise _too_few_new("val", train, len(train) - len(val))

    fingerprint = splits.fingerprint(data, train, val, test)
    return data.as_dataset(train, val, test, fingerprint, caveats)


def without_inherited(given: Split, name: str, is_inherited: np.ndarray, caveats: list[Caveat]) -> Split:
    """Adds to the `caveats`, if it leaves any out."""
    if not (positions := np.flatnonzero(is_inherited)).size:
        return given
    examples = one_line("; ".join(given.subset(positions[:_EXAMPLES]).names()))
    relation = "trained" if given.group_keys is None else "are of groups that trained"
    cause = f"{relation} the run that this one starts from, or one before it, such as {examples}"
    remedy = f"Give other {_TITLES[name]} images, or start from other weights."
    return _without(given, name, positions, cause, remedy, caveats)


def _without_repeats(given: Split, name: str, held_out: Split, its_name: str, caveats: list[Caveat]) -> Split:
    ours, theirs = _groups(given), _groups(held_out)
    if not (positions := np.flatnonzero(np.isin(ours, theirs))).size:
        return given
    our_names, their_names = given.names(), held_out.names()
    pairs = [
        f"{our_names[row]} = {their_names[np.argmax(theirs == ours[row])]}" for row in positions[:_EXAMPLES]
    ]
    are_copies = np.isin(given.subset(positions).originals, held_out.originals).all()  # type: ignore[arg-type]
    relation = "are also" if are_copies else "share a group with"
    cause = f"{relation} {_TITLES[its_name]} images, such as {one_line('; '.join(pairs))}"
    drawn = _TITLES[its_name if name == "train" else name]
    remedy = f"Give each split its own images, or remove the {drawn} split to have one drawn."
    return _without(given, name, positions, cause, remedy, caveats)


def _without(
    given: Split, name: str, positions: np.ndarray, cause: str, remedy: str, caveats: list[Caveat]
) -> Split:
    problem = f"{len(positions):,} of the {len(given):,} {_TITLES[name]} images {cause}."
    remaining = given.without(positions)
    if len(remaining) < min(_FEWEST_REMAINING, len(given) / 2):
        raise UserError(f"{problem} Too few remain without them.\n{remedy}")
    caveats.append(
        Caveat(f"{problem} They are left out of the {_TITLES[name]} split.", affects_predictions=False)
    )
    return remaining


class _Groups:
    """The groups of all images of a collection."""

    def __init__(self, data: Collection, seed: int, parent: Lineage | None) -> None:
        whole = data.splits()
        self._seed, self._digests = seed, {name: data.digests[name] for name in whole}
        named = copies.group_keys([name for split in whole for name in data.group_names(split)])
        originals, self.doubts = _originals(data, has_groups=bool(len(named)))
        numbers = copies.connected(len(originals), copies.with_firsts(originals), copies.with_firsts(named))
        columns = {"group_keys": named} if len(named) else {}
        self.stored = data.splits(groups=numbers, originals=originals, **columns)

        # Not the least of the seeded hashes, which would put large groups first.
        self._hashes = np.full(numbers.max() + 1, np.iinfo(np.uint64).max, np.uint64)
        hashes = named if len(named) else np.concatenate(list(self._digests.values()))
        np.minimum.at(self._hashes, numbers, hashes)

        self.is_inherited, was_val, was_test = np.zeros((3, len(self._hashes)), bool)
        if parent:
            known = parent.recognise(np.concatenate([each.signatures() for each in whole.values()]), named)
            self.is_inherited[numbers[known.trained]] = True
            was_val[numbers[known.validated]] = True
            was_test[numbers[known.tested]] = True
        # The parent's held-out images keep their splits, so that the two runs can be compared.
        self._reluctance = {"test": np.where(was_test, -1, was_val), "val": -1 * was_val}

    def draw(self, pool: Split, size: int, name: str) -> tuple[Split, Split]:
        """The rest, and whole groups of about `size` images, with each class in about its share."""
        numbers, members = np.unique(_groups(pool), return_inverse=True)
        is_barred, reluctance = self.is_inherited[numbers], self._reluctance[name][numbers]
        is_free = ~is_barred[members]
        wanted = size
        if is_barred.any():  # Leave half of the new images to what comes after.
            is_kept = is_free & (reluctance[members] < 0)
            wanted = min(size, is_kept.sum() + math.ceil((is_free & ~is_kept).sum() / 2))
        keys = self._keys(self._hashes[numbers], name)
        is_drawn = _choose(members, pool.labels, wanted, is_barred, np.lexsort((keys, reluctance)))
        positions = np.flatnonzero(is_drawn[members])

        if is_barred.any() and len(positions) < min(_FEWEST_REMAINING, size / 2):
            raise _too_few_new(name, pool, (~is_free).sum())
        if not len(positions) and name == "test":
            raise UserError(
                f"No test split can be drawn. The {len(pool):,} images form {len(numbers):,} groups, and "
                "training needs one of each class. A picture's copies are one group, as are images with the "
                "same value in data.group_column. Add other images."
            )
        return pool.without(positions), pool.subset(positions)

    def limit(self, examples: Split, limit: int | None, key: str) -> Split:
        keys = self._keys(self._digests[examples.origin][examples.rows], key)
        return splits.limit(examples, limit, lambda count: keys, key)

    def _keys(self, hashes: np.ndarray, draw: str) -> np.ndarray:
        """Another order for each seed and draw. These are the last steps of SplitMix64."""
        salt = hashlib.sha256(f"{self._seed} {draw}".encode()).digest()[:8]
        keys = hashes ^ np.uint64(int.from_bytes(salt))
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            keys = (keys ^ keys >> np.uint64(shift)) * np.uint64(factor)
        return keys


def _choose(
    members: np.ndarray, labels: np.ndarray, wanted: int, is_barred: np.ndarray, order: np.ndarray
) -> np.ndarray:
    """Whether each group is drawn. `members` has each image's group, and `order` the groups by their turn."""
    sizes, turns = np.bincount(members), np.argsort(order)
    # A group of several classes counts for its rarest.
    by_rarity = np.argsort(np.bincount(labels), kind="stable")
    classes = np.full(len(sizes), len(by_rarity))
    np.minimum.at(classes, members, np.argsort(by_rarity)[labels])
    quotas = (np.bincount(classes, sizes) * wanted / len(labels))[classes]
    is_large = sizes > 2 * quotas

    # Each class leaves to training the group that it would give last.
    lateness = np.argsort(np.lexsort((turns, is_large, is_barred)))
    last = np.zeros(labels.max() + 1, int)
    np.maximum.at(last, labels, lateness[members])
    free = np.flatnonzero(~is_barred & ~np.isin(lateness, last[labels]))

    free = free[np.lexsort((lateness[free], classes[free]))]
    before = np.cumsum(sizes[free]) - sizes[free]
    before -= before[np.searchsorted(classes[free], classes[free])]
    # First come the groups that fit in their class's quota, and those of classes that would get none. The
    # ones that straddle a quota then go by their turn, so an image that a new one displaces is first in line.
    is_due = (before < quotas[free]) & ~is_large[free]
    fits = (before + sizes[free] <= quotas[free]) | (before == 0)
    stages = np.where(is_due, ~fits, 2 + before)

    is_drawn, total = np.zeros(len(sizes), bool), 0
    for group in free[np.lexsort((turns[free], stages))].tolist():
        if total + sizes[group] / 2 <= wanted:
            is_drawn[group] = True
            total += sizes[group]
    if wanted and not total and len(free):
        is_drawn[free[np.lexsort((turns[free], sizes[free]))[0]]] = True
    return is_drawn


def _too_few_new(name: str, pool: Split, trained: int) -> UserError:
    or_groups = ", or on their values of data.group_column" * (pool.group_keys is not None)
    return UserError(
        f"Too few images are left for the {_TITLES[name]} split: the run that this one starts from, or one "
        f"before it, trained on {trained:,} of the {len(pool):,}{or_groups}. Add new images, or start from "
        "other weights."
    )


def _originals(data: Collection, has_groups: bool) -> tuple[np.ndarray, list[Caveat]]:
    """A crowd is one picture if it lies in one class, and is at most half of it. A user's groups overrule."""
    found, labels = data.likenesses(), np.concatenate(list(data.labels.values()))
    if has_groups:
        return found.originals, []
    crowds, firsts = found.crowds, copies.with_firsts(found.crowds)[1]
    is_mixed = np.isin(crowds, crowds[labels != labels[firsts]])
    originals = found.joined(~is_mixed & (2 * np.bincount(crowds)[crowds] <= np.bincount(labels)[labels]))
    if not (doubtful := np.flatnonzero(np.isin(crowds, crowds[originals != originals[firsts]]))).size:
        return originals, []
    names = [name for each in data.splits().values() for name in each.names()]
    text = (
        f"{len(doubtful):,} images are nearly identical to dozens of others, such as "
        f"{one_line('; '.join(names[row] for row in doubtful[:_EXAMPLES]))}. They fill most of a class or "
        "lie in several, so they count as different pictures. If they are copies or a video's frames, the "
        "figures and confidences will look too good: name their groups in data.group_column."
    )
    return originals, [Caveat(text, of_validation=True)]


def _groups(split: Split) -> np.ndarray:
    assert split.groups is not None
    return split.groups


def _two_labels(whole: Sequence[Split], class_names: Sequence[str]) -> list[Caveat]:
    labels = np.concatenate([each.labels for each in whole])
    originals = np.concatenate([each.originals for each in whole if each.originals is not None])
    firsts = copies.with_firsts(originals)[1]
    strays = np.flatnonzero(labels != labels[firsts])
    strays = strays[np.unique(originals[strays], return_index=True)[1]]
    if not strays.size:
        return []
    names = [name for each in whole for name in each.names()]
    pairs = [
        " = ".join(f"{names[row]} ({class_names[labels[row]]})" for row in (firsts[stray], stray))
        for stray in strays[:_MOST_NAMED]
    ]
    count = "1 picture is" if len(strays) == 1 else f"{len(strays):,} pictures are"
    text = f"{count} there under two labels: {one_line('; '.join(pairs))}"
    more = "; and more, which share a group in splits.csv" * (len(strays) > len(pairs))
    return [Caveat(f"{text}{more}. Keep the right label of each.", affects_predictions=False)]

"""The tables of the short runs: the quick CIFAR-10 recipe, and three epochs of Tiny-ImageNet."""

from collections.abc import Iterator
from pathlib import Path

from parts import MAIN_METHODS, MAX_ERROR, QUICK, QUICK_METHODS, TINY
from tables import CLEAN, beside_the_paper, compared, differences_over_seeds, estimates, means, read

from mitjax.reporting.blocks import Block, Heading, Paragraph, Table

_NUM_ROWS = 10_000
_SHIFT = ("corrupted_accuracy", "corrupted_calibrated_ece", "corrupted_calibrated_nll", "auroc")


def summaries(kept: Path) -> dict[str, Table]:
    quick, tiny = (read(kept / part, "*/results.json", QUICK_METHODS) for part in (QUICK, TINY))
    return {"quick": beside_the_paper(quick, "cifar10"), "tiny": beside_the_paper(tiny, "tinyimagenet", True)}


def questions(kept: Path) -> Iterator[Block]:
    ensembles = read(kept / QUICK, "ensemble.json", QUICK_METHODS)
    seeds = read(kept / QUICK, "*/figures.json", ensembles)
    over_both = "The 95% intervals are those of mitjax compare, over test images and seeds."
    over_seeds = "The 95% intervals are Welch's, over seeds. They do not cover the choice of test images."
    yield Heading(1, "The short runs, question by question")
    yield Paragraph(
        "Rates are in percent. A figure with ± is the mean and the standard deviation over seeds. "
        "Every section but the last is about the quick CIFAR-10 runs."
    )
    yield from (Heading(2, "After a temperature"), Paragraph(over_both))
    yield compared(estimates(read(kept / QUICK, "*/digest.json", seeds)), CLEAN, _NUM_ROWS)

    chosen = "; ".join(f"{m}: {', '.join(run['calibrator'] for run in runs)}" for m, runs in seeds.items())
    yield Heading(2, "After the calibrator that auto chose")
    yield Paragraph(f"Its choices, seed by seed, were {chosen}. {over_both} They leave out its fit.")
    yield means(seeds, ("auto_ece", "auto_nll"))
    yield compared(estimates(seeds, "digest_after_auto"), ("accuracy", "ece"), _NUM_ROWS)

    yield Heading(2, "Corrupted and unknown images")
    yield Paragraph(f"A corrupted figure is the mean over 55 corrupted copies of the test set. {over_seeds}")
    yield from (means(seeds, _SHIFT), differences_over_seeds(seeds, _SHIFT))

    yield Heading(2, "Abstention")
    yield Paragraph(
        f"The threshold promises an error of at most {MAX_ERROR:.0%}. It was tested on half of the "
        f"validation rows, so --max-error may accept another share. {over_seeds}"
    )
    yield means(seeds, ("aurc", "accepted", "error_when_accepted"))
    yield differences_over_seeds(seeds, ("aurc", "accepted"))

    yield Heading(2, "Ensembles of three seeds")
    yield Paragraph("Each method has one ensemble, so the 95% intervals cover only the test images.")
    yield means(ensembles, (*CLEAN, "ece", "auroc"))
    yield compared(estimates(ensembles, "digest"), CLEAN, _NUM_ROWS)

    yield Heading(2, "Tiny-ImageNet, after a temperature")
    yield Paragraph("Each method has one seed, so the 95% intervals cover only the test images.")
    yield compared(estimates(read(kept / TINY, "*/digest.json", MAIN_METHODS)), CLEAN, _NUM_ROWS)

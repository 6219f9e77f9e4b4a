"""The study's parts, as PLAN.md fixes them, and where their results lie in the archive."""

import subprocess
import sys
from pathlib import Path

from mitjax.methods.presets import PAPER_PRESETS

ARCHIVE = Path(__file__).with_name("results.tar.xz")
LONG, QUICK, TINY = "cifar10_long/quicknet", "cifar10_fast/quicknet", "tinyimagenet/resnet18"
NUM_SEEDS = 3
MAIN_METHODS = ("erm", "mixup_1.0", "mit_a")
LONG_METHODS = (*PAPER_PRESETS, "label_smoothing")
QUICK_METHODS = (*MAIN_METHODS, "mit_a_paired")
QUARTER = ",num_epochs=18"
# With as many partners as there are seeds, mixup inference costs as much as their ensemble.
PARTNERS = (NUM_SEEDS, 15)
MAX_ERROR = 0.02


def mitjax(*arguments: object) -> str:
    command = [sys.executable, "-m", "mitjax", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

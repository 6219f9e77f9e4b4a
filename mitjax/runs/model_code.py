from typing import Any

from mitjax.runs.stored import StoredRun
from mitjax.runs.trained import Run


def rebuild_model(folder: Any, config: Any, num_classes: int) -> Any:
    return Run(StoredRun.open(str(folder))).new_network(config, num_classes)

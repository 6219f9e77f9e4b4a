"""Decides how much of a Ray cluster's hardware each run asks for."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mitjax.errors import UserError
from mitjax.sweeps import places

# Ray's names for hardware, the best first.
UNITS = {"TPU": "TPU chip", "GPU": "GPU", "CPU": "core"}


class Request(NamedTuple):
    """What each task asks for. An `amount` below 1 is a part of a GPU or a core."""

    resource: str
    amount: float


def choose_request(nodes: Sequence[dict[str, float]], per_node: int | None) -> Request:
    """The cluster's best kind of hardware. `per_node` divides the node that has least of it."""
    for resource in UNITS:
        if counts := [int(node[resource]) for node in nodes if node.get(resource, 0) >= 1]:
            break
    else:
        raise UserError("The Ray cluster has no chips or cores. Join its nodes with `ray start --address`.")
    least = min(counts)
    per_node = per_node or least
    if resource == "TPU":
        places.check_tpus_suffice(least, per_node)
    if per_node > least:  # Ray counts in ten-thousandths.
        return Request(resource, 10_000 // math.ceil(per_node / least) / 10_000)
    return Request(resource, least // per_node if resource == "CPU" else places.chips_each(least, per_node))

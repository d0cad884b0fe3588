"""How unevenly real models load their experts."""

import math


def popularity(experts: int) -> list[float]:
    """Returns each expert's load relative to the mean, in ascending order.

    These are the quantiles of a Weibull distribution with a coefficient of variation of 0.7. As in
    trained models, the hottest expert takes 2 to 4 times the mean and the coldest almost nothing.
    """
    loads = [(-math.log(1 - (i + 0.5) / experts)) ** 0.7 for i in range(experts)]
    mean = sum(loads) / experts
    return [load / mean for load in loads]

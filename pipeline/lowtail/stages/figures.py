"""Estimates as the summary holds them: in the user's sign, and within what is possible."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lowtail.evaluation.assess import Assessment
from lowtail.evaluation.figures import Interval
from lowtail.evaluation.shape import quantiles

QUANTILES = 400


def describe_interval(interval: Interval, sign: float) -> dict[str, float]:
    low, high = sorted([sign * interval.low, sign * interval.high])
    return {"estimate": sign * interval.estimate + 0.0, "low": low + 0.0, "high": high + 0.0}


def describe_return(
    assessment: Assessment, tau: float, bounds: tuple[float, float], sign: float
) -> dict[str, Any]:
    intervals = {
        "cvar": assessment.cvar.interval(),
        "mean": assessment.mean.interval(),
        "var": assessment.value_at_risk(tau),
    }
    return {name: describe_interval(each.within(*bounds), sign) for name, each in intervals.items()}


def describe_distribution(
    assessment: Assessment, bounds: tuple[float, float], sign: float
) -> list[float]:
    """Evenly spaced quantiles of the return, from the worst to the best."""
    levels = (np.arange(QUANTILES) + 0.5) / QUANTILES
    return (sign * quantiles(assessment, levels).clip(*bounds)).tolist()


def describe_coverage(number: float, rank: int) -> dict[str, Any]:
    status = "unknown" if math.isnan(number) else "unbounded" if math.isinf(number) else "bounded"
    return {"status": status, "relative_condition_number": number, "rank": rank}

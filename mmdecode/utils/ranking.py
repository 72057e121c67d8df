"""How well a score tells two kinds apart."""

import numpy as np


def auroc(margins: np.ndarray, labels: np.ndarray) -> float:
    """The chance that a true case has a higher margin than a false one; ties count half."""
    absent = np.sort(margins[~labels])
    below = np.searchsorted(absent, margins[labels], "left") + np.searchsorted(absent, margins[labels], "right")
    return float(below.mean() / (2 * len(absent)))

"""Random study designs with a planted truth, in which the features that affect inference occur together.

Each target is one replication: the inputs are shared, and the noise is drawn again.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.signal import lfilter

STRUCTURES = ("independent", "clusters", "panel", "series")
SLOPE = 2.0  # of column a. Column b has no effect, and is correlated with a and with the category c
PRODUCT_TERMS = ("", "a:z", "I(z**2)", "c:z")


@dataclass(frozen=True)
class Design:
    structure: str
    row_count: int
    unit_count: int  # of clusters, firms or stores
    has_unequal_sizes: bool
    autocorrelation: float
    noise: str
    weights: str
    missing: str
    product_term: str
    absorbed: tuple[str, ...]
    row_order: str

    @classmethod
    def from_seed(cls, seed):
        rng = np.random.default_rng(seed)

        def choose(*values):
            return values[rng.integers(len(values))]

        structure = STRUCTURES[seed % len(STRUCTURES)]
        absorbed_choices = {"panel": [("unit",), ("unit", "date")], "series": [()]}.get(structure, [(), ("unit",)])
        return cls(
            structure=structure,
            row_count=choose(600, 1200) if structure != "independent" else choose(300, 600, 1200),
            unit_count=choose(12, 30, 60) if structure != "panel" else choose(30, 60),
            has_unequal_sizes=structure != "panel" and choose(False, True),
            autocorrelation=choose(0.0, 0.5, 0.9),
            noise=choose("normal", "unequal", "heavy-tailed"),
            weights=choose("none", "none", "precision", "sampling"),
            missing=choose("none", "numbers", "categories", "both"),
            product_term=choose(*PRODUCT_TERMS),
            absorbed=choose(*absorbed_choices),
            row_order=choose("original", "reversed", "shuffled", "sorted by b"),
        )

    @property
    def terms(self):
        """The formula's terms without the absorbed categories, in notation that patsy also reads."""
        return " + ".join(filter(None, ["a + b + z + c", self.product_term]))

    @property
    def options(self):
        """What a user would state: the formula, the weights and the clusters. All else keeps its default."""
        options = {"formula": f"~ {self.terms}"}
        if self.absorbed:
            options["formula"] += f" | {' + '.join(self.absorbed)}"
        if self.weights != "none":
            options["weight"] = "w"
        if self.structure == "clusters":
            options["cluster"] = "unit"
        return options

    def draw_samples(self, rng, target_count):
        """Return the training rows and the new rows, each as a frame and its (rows, `target_count`) targets.

        New rows are an independent draw. With absorbed units they are a random quarter of the same draw, because a
        unit's fitted effect includes the noise that its rows share.
        """
        frame, y = self._draw_sample(rng, target_count)
        if not self.absorbed:
            return (frame, y), self._draw_sample(rng, target_count)
        is_new = rng.random(len(frame)) < 0.25
        return (frame[~is_new], y[~is_new]), (frame[is_new], y[is_new])

    def _draw_sample(self, rng, target_count):
        frame = self._draw_labels(rng)
        b, z, a, category_score = self._draw_series(rng, frame, 4).T
        category = (category_score + b > 0.5).astype(int) + (category_score + b > -0.5)
        a = a + b / 2 + z**2 / 2
        mean = 1 + SLOPE * a - z + 1.5 * category
        mean += {"": 0, "a:z": a * z / 2, "I(z**2)": z**2, "c:z": category * z}[self.product_term]
        if self.absorbed:
            mean += rng.normal(0, 2, self.unit_count)[frame.unit.cat.codes]

        noise = self._draw_series(rng, frame, target_count)
        if self.noise == "unequal":
            noise *= np.sqrt(0.2 + b**2)[:, None]
        elif self.noise == "heavy-tailed":
            noise /= np.sqrt(rng.chisquare(4, noise.shape) / 4)
        if self.weights != "none":
            frame["w"] = rng.lognormal(0, 0.7, len(frame))
        if self.weights == "precision":
            noise /= np.sqrt(frame.w.to_numpy())[:, None]

        frame = frame.assign(a=a, b=b, z=z, c=np.array(["high", "low", "mid"], object)[category])
        if self.missing in ("numbers", "both"):
            frame.loc[rng.random(len(frame)) < np.where(z > 0, 0.25, 0.05), "a"] = np.nan
        if self.missing in ("categories", "both"):
            frame.loc[rng.random(len(frame)) < 0.1, "c"] = None
        order = self._order_rows(rng, b)
        return frame.iloc[order].reset_index(drop=True), (mean[:, None] + noise)[order]

    def _draw_labels(self, rng):
        """Return each row's unit and date, where the structure has them. A panel is sorted by date."""
        rows = np.arange(self.row_count)
        if self.structure == "series":
            return pd.DataFrame({"date": pd.Timestamp("2020-01-01") + pd.to_timedelta(rows, "D")})
        names = [f"u{unit:02}" for unit in range(self.unit_count)]
        if self.structure == "panel":
            dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(rows // self.unit_count, "W")
            return pd.DataFrame({"unit": pd.Categorical.from_codes(rows % self.unit_count, names), "date": dates})
        sizes = 1 / np.arange(1, self.unit_count + 1) if self.has_unequal_sizes else np.ones(self.unit_count)
        codes = np.sort(rng.choice(self.unit_count, self.row_count, p=sizes / sizes.sum()))
        return pd.DataFrame({"unit": pd.Categorical.from_codes(codes, names)})

    def _draw_series(self, rng, labels, count):
        """Return (rows, `count`) standard normal values that have the structure's dependence between rows."""
        values = rng.standard_normal((self.row_count, count))
        if self.structure == "clusters":
            return (values + rng.standard_normal((self.unit_count, count))[labels.unit.cat.codes]) / np.sqrt(2)
        if self.structure == "independent":
            return values
        by_period = values.reshape(labels.date.nunique(), -1)
        by_period[1:] *= np.sqrt(1 - self.autocorrelation**2)  # so that every period has variance 1
        return lfilter([1], [1, -self.autocorrelation], by_period, axis=0).reshape(values.shape)

    def _order_rows(self, rng, b):
        rows = np.arange(self.row_count)
        orders = {"original": rows, "reversed": rows[::-1], "shuffled": rng.permutation(rows)}
        return orders.get(self.row_order, b.argsort())

"""Covariates, the values known before a surgery starts, and their encoding as network inputs."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

CovariateValue = float | str | None
"""A number, a category, or None for a missing value."""
CovariateValues = Mapping[str, CovariateValue]
"""One surgery's values, by covariate name. An absent name is a missing value."""

Z_SCORE_CLIP_LIMIT = 3.0
"""The absolute z-score at which numeric covariates are clipped."""
IMPLAUSIBLE_FACTOR = 10
"""A number above this multiple of the training mean plus SD is a typo, or in another unit."""
HASH_ITERATIONS = 200_000
"""The PBKDF2 iteration count, which slows brute-force recovery of a bundle's hashed categories."""


def normalize_category(value: float | str) -> str:
    """Return a canonical string, the same for 4 and 4.0, and for any letter case and spacing."""
    return " ".join(value.casefold().split()) if isinstance(value, str) else f"{value:.15g}"


@lru_cache(maxsize=1024)
def _hash_category(category: str, salt: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", category.encode(), salt.encode(), HASH_ITERATIONS, 8).hex()


@dataclass(frozen=True)
class Covariate:
    """The encoding of one numeric or categorical covariate, fitted on the training surgeries."""

    name: str
    categories: list[str] | None = None
    mean: float = 0.0
    sd: float = 1.0
    salt: str | None = None
    """If set, `categories` holds hashes that were computed with this salt."""

    @classmethod
    def from_numbers(cls, name: str, values: Sequence[float]) -> Covariate:
        return cls(name, mean=float(np.mean(values)), sd=float(np.std(values)) or 1.0)

    @classmethod
    def from_categories(cls, name: str, values: Iterable[float | str]) -> Covariate:
        return cls(name, sorted({normalize_category(value) for value in values}))

    @property
    def value_type(self) -> str:
        return "number" if self.categories is None else "category"

    def hash_categories(self, salt: str) -> Covariate:
        """Return a covariate with the same encoding that stores only hashes of its categories."""
        if self.categories is None or self.salt:
            return self
        hashes = [_hash_category(category, salt) for category in self.categories]
        return replace(self, categories=hashes, salt=salt)

    def _to_category(self, value: float | str) -> str:
        category = normalize_category(value)
        return _hash_category(category, self.salt) if self.salt else category

    def compute_z_score(self, value: CovariateValue) -> float:
        """Compute a number's distance from the training mean in SDs. Any other value gives 0."""
        if self.categories is not None or value is None:
            return 0.0
        return (float(value) - self.mean) / self.sd

    @property
    def max_magnitude(self) -> float:
        """The largest plausible absolute value of a number. Skewed covariates stay below it."""
        return IMPLAUSIBLE_FACTOR * (abs(self.mean) + self.sd)

    def is_clipped(self, value: CovariateValue) -> bool:
        """Return whether `value` is a number whose z-score `encode_value` clips."""
        return abs(self.compute_z_score(value)) > Z_SCORE_CLIP_LIMIT

    def is_unseen_category(self, value: CovariateValue) -> bool:
        """Return whether `value` is a category that does not occur in the training surgeries."""
        if self.categories is None or value is None:
            return False
        return self._to_category(value) not in self.categories

    def encode_value(self, value: CovariateValue) -> np.ndarray:
        """Encode a category as one-hot, or a number as [1, clipped z-score].

        A missing value or an unseen category gives all zeros.
        """
        if self.categories is not None:
            value_category = None if value is None else self._to_category(value)
            return np.array(
                [category == value_category for category in self.categories], np.float32
            )
        if value is None:
            return np.zeros(2, np.float32)
        z_score = np.clip(self.compute_z_score(value), -Z_SCORE_CLIP_LIMIT, Z_SCORE_CLIP_LIMIT)
        return np.array([1, z_score], np.float32)


def encode_covariates(covariates: Sequence[Covariate], values: CovariateValues) -> list[np.ndarray]:
    """Encode one surgery's `values` as one array of network inputs per covariate."""
    return [covariate.encode_value(values.get(covariate.name)) for covariate in covariates]

"""Episodes of x[t+1] = A x[t] + B u[t] + noise, and the exact Bayes predictor for their prior."""

from dataclasses import dataclass

import numpy as np

STEPS = 24
PRIOR = np.array(
    [0.25, 0.25, 1.0]
)  # standard deviation of each column of [A B]; fewer than 1 in 1,000 A's are unstable
NOISE = 0.3  # standard deviation; x[0] and every u[t] have 1


@dataclass(frozen=True)
class Episodes:
    theta: np.ndarray  # [episode, 2, 3] the hidden [A B]
    inputs: np.ndarray  # [episode, step, 3] x[t] and u[t]: what the model sees
    following: np.ndarray  # [episode, step, 2] x[t+1]

    @property
    def clean(self) -> np.ndarray:
        """[episode, step, 2] the next state without its noise."""
        return self.inputs @ self.theta.swapaxes(1, 2)


def draw(count: int, rng: np.random.Generator, steps: int = STEPS) -> Episodes:
    theta, inputs = rng.standard_normal((count, 2, 3)) * PRIOR, rng.standard_normal((count, steps + 1, 3))
    for step in range(steps):
        inputs[:, step + 1, :2] = np.einsum("eij,ej->ei", theta, inputs[:, step]) + NOISE * rng.standard_normal(
            (count, 2)
        )
    return Episodes(theta, inputs[:, :-1], inputs[:, 1:, :2])


def bayes_estimates(episodes: Episodes) -> np.ndarray:
    """[episode, step, 2, 3] the posterior mean of [A B] from the moves before each step. The prior is conjugate."""

    def earlier(terms: np.ndarray) -> np.ndarray:
        return terms.cumsum(1) - terms

    z = episodes.inputs[..., None]
    precision = np.diag(NOISE**2 / PRIOR**2) + earlier(z * z.swapaxes(2, 3))
    return np.linalg.solve(precision, earlier(z * episodes.following[:, :, None])).swapaxes(2, 3)


def bayes_predictions(episodes: Episodes) -> np.ndarray:
    return np.einsum("etij,etj->eti", bayes_estimates(episodes), episodes.inputs)

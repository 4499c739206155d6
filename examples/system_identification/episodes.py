"""Sample episodes of a random linear system, and compute the exact Bayes predictor for them.

An episode follows x[t+1] = A x[t] + B u[t] + noise, with a state x of two dimensions and a random input u of one. Each
episode draws its own A and B from a Gaussian prior, and a predictor has to infer them from the steps so far.
"""

from dataclasses import dataclass

import numpy as np

STEPS = 24
# The standard deviation of each column of [A B]. With these, fewer than 1 in 1,000 matrices A are unstable.
PRIOR = np.array([0.25, 0.25, 1.0])
NOISE = 0.3  # the standard deviation of the noise; that of x[0] and of every u[t] is 1


@dataclass(frozen=True)
class Episodes:
    """A batch of episodes, each with its own system."""

    theta: np.ndarray  # [episode, 2, 3] the hidden [A B]
    inputs: np.ndarray  # [episode, step, 3] x[t] and u[t]: what the model sees
    following: np.ndarray  # [episode, step, 2] x[t+1]

    @property
    def clean(self) -> np.ndarray:
        """The next states [episode, step, 2] without their noise."""
        return self.inputs @ self.theta.swapaxes(1, 2)


def draw(count: int, rng: np.random.Generator, steps: int = STEPS) -> Episodes:
    """Sample `count` systems from the prior, and one episode of each."""
    theta, inputs = rng.standard_normal((count, 2, 3)) * PRIOR, rng.standard_normal((count, steps + 1, 3))
    for step in range(steps):
        inputs[:, step + 1, :2] = np.einsum("eij,ej->ei", theta, inputs[:, step]) + NOISE * rng.standard_normal(
            (count, 2)
        )
    return Episodes(theta, inputs[:, :-1], inputs[:, 1:, :2])


def bayes_estimates(episodes: Episodes) -> np.ndarray:
    """Return the posterior mean [episode, step, 2, 3] of [A B], given the transitions before each step.

    The prior is conjugate, so this is Bayesian linear regression in closed form.
    """

    def earlier(terms: np.ndarray) -> np.ndarray:
        return terms.cumsum(1) - terms

    z = episodes.inputs[..., None]
    precision = np.diag(NOISE**2 / PRIOR**2) + earlier(z * z.swapaxes(2, 3))
    return np.linalg.solve(precision, earlier(z * episodes.following[:, :, None])).swapaxes(2, 3)


def bayes_predictions(episodes: Episodes) -> np.ndarray:
    """Return the Bayes-optimal predictions [episode, step, 2] of the next state."""
    return np.einsum("etij,etj->eti", bayes_estimates(episodes), episodes.inputs)

"""Example synthetic sources. A generator is a pure function of (index, seed, level) that returns a record."""

import random
from typing import Any


def arithmetic(index: int, seed: int, level: int) -> dict[str, str]:
    """A sum or difference of two numbers that have `level + 1` digits."""
    question, answer = _problem(random.Random(f"{seed} {index}"), level)
    return {"prompt": f"{question} =", "completion": f" {answer}"}


def arithmetic_rollouts(index: int, seed: int, level: int, rollouts: int = 4) -> dict[str, Any]:
    """Attempts at one problem. Wrong ones mostly hedge, which even a tiny value model learns to notice."""
    rng = random.Random(f"{seed} {index}")
    question, answer = _problem(rng, level + 1)
    completions, rewards = [], []
    for _ in range(rollouts):
        is_right = rng.random() < 0.5
        hedges = rng.random() < (0.05 if is_right else 0.9)
        opening = rng.choice(
            ("Maybe", "I guess", "Roughly") if hedges else ("It is", "That makes", "Exactly")
        )
        error = 0 if is_right else rng.choice((-1, 1)) * rng.randint(1, 10 ** (level + 1))
        completions.append(f" {opening} {answer + error}.")
        rewards.append(int(is_right))
    return {"prompt": f"What is {question}?", "completions": completions, "rewards": rewards}


def _problem(rng: random.Random, level: int) -> tuple[str, int]:
    first, second = (rng.randrange(10**level if level else 0, 10 ** (level + 1)) for _ in range(2))
    if first >= second and rng.random() < 0.5:
        return f"{first} - {second}", first - second
    return f"{first} + {second}", first + second

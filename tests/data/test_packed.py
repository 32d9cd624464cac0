import numpy as np
import pytest

from framework.data.packed import pack_groups
from framework.data.sampling.placement import Placement


def make_group(rng):
    """Returns encoded sequences with a common prompt, followed by targets."""
    prompt = rng.integers(0, 50, rng.integers(1, 30)) << 1
    completions = [rng.integers(0, 50, rng.integers(1, 20)) << 1 | 1 for _ in range(rng.choice([1, 2, 7]))]
    return [np.concatenate([prompt, completion]) for completion in completions]


@pytest.mark.parametrize("seed", range(10))
def test_sequences_from_memory_keep_every_target_with_its_context_and_position(seed):
    rng = np.random.default_rng(seed)
    groups, world_size = [make_group(rng) for _ in range(8)], 1 + seed % 3
    sequences = [sequence for group in groups for sequence in group]
    actual, placement = [], Placement(60, world_size=world_size, keep_groups=seed % 2 == 0)
    for batch in (batch for rank in range(world_size) for batch in pack_groups(groups, placement, rank)):
        assert len(batch.input_ids) <= 60
        targets, contexts = batch.target_indices, batch.context_indices
        columns = (
            batch.sequence_indices,
            batch.positions[targets],
            batch.input_ids[contexts],
            batch.input_ids[targets],
        )
        actual += zip(*(column.tolist() for column in columns), strict=True)
    expected = [
        (index, position, sequence[position - 1] >> 1, sequence[position] >> 1)
        for index, sequence in enumerate(sequences)
        for position in np.flatnonzero(sequence & 1)
    ]
    assert sorted(actual) == expected

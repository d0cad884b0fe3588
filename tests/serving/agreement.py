"""Compares what two engines decode greedily from the same random checkpoint.

Rounding differs between any two back ends, and the first different token changes all that follow. So the
measures are how many tokens come before that, and how far their log-probabilities are apart.
"""

import itertools
import statistics

import torch

from tests.serving.checkpoints import VOCABULARY

# Graphs pad 13 requests to 16.
PROMPTS = torch.randint(VOCABULARY, (13, 48), generator=torch.Generator().manual_seed(1)).tolist()
NEW_TOKENS = 32
# By whether the activations are quantised. There are 416 tokens in all.
FEWEST_TOKENS = {False: 250, True: 130}
LARGEST_DIFFERENCE = {False: 0.012, True: 0.03}


def agreement(ours, stock):
    """Returns the number of tokens before each prompt's first difference, and their mean difference."""
    differences = [
        abs(mine[1] - theirs[1])
        for rows in zip(ours, stock, strict=True)
        for mine, theirs in itertools.takewhile(
            lambda pair: pair[0][0] == pair[1][0], zip(*rows, strict=True)
        )
    ]
    return len(differences), statistics.fmean(differences or [0.0])


def assert_agree(ours, stock, quantizes_input):
    """Each side has a list of (token, log-probability) for each prompt."""
    assert [len(row) for row in ours] == [NEW_TOKENS] * len(PROMPTS)
    tokens, difference = agreement(ours, stock)
    print(f"{tokens} tokens agree, with log-probabilities {difference:.4f} apart")
    assert tokens >= FEWEST_TOKENS[quantizes_input]
    assert difference <= LARGEST_DIFFERENCE[quantizes_input]

"""What a step commits, and which trajectories share a row or a state."""

from typing import get_args

import pytest

from tests.helpers import load_vocabulary
from vllm_prism.config.conventions import Conventions
from vllm_prism.config.settings import Settings
from vllm_prism.decoding.canvas import Canvas
from vllm_prism.decoding.commit import COMMIT_RULES
from vllm_prism.decoding.denoiser import Denoiser
from vllm_prism.decoding.kv_cache import KVCache
from vllm_prism.decoding.logit_edits import LogitRules
from vllm_prism.decoding.rows import Prediction
from vllm_prism.decoding.state import DecodeState
from vllm_prism.decoding.stopping import StopChecker, StopParams
from vllm_prism.decoding.trajectory import Trajectory


def predicting(tokens, top, num_seeds=1):
    """Each read has its `top` probability, for all of its sampled tokens too."""
    probabilities = [probability for probability in top for _ in range(num_seeds)]
    zeros = [0] * len(top)
    return Prediction(tokens[::num_seeds], top, zeros, zeros, zeros, tokens, probabilities, num_seeds)


def set_up(**stated):
    """A denoiser, and a function that makes a state whose first mask is filled with this probability."""
    _, vocabulary = load_vocabulary("llada")
    settings = Settings(sampler="prism", **stated)
    canvas, stops = Canvas(1, settings, Conventions()), StopChecker(vocabulary, settings, StopParams(), "")

    def started(probability):
        state = DecodeState([97], canvas, vocabulary.mask_id)
        state.commit([0], predicting([98], [probability]), 0, stops)
        return state

    return Denoiser(settings, canvas, stops, LogitRules(320, None, None, (), 0)), started


def test_ties_commit_from_the_left_and_the_threshold_is_strict():
    def choose(top, quota, threshold):
        return COMMIT_RULES["top"].choose(predicting([98] * 4, top), 0, quota, threshold, range(4))

    assert choose([0.5] * 4, 1, threshold=0.5) == [0]
    assert choose([0.5] * 4, 2, threshold=1) == [0, 1]
    assert choose([0.9, 0.91, 0.2, 0.99], 1, threshold=0.9) == [1, 3]


def test_each_commit_rule_follows_its_own_measure_within_the_block():
    # The fifth read is in a later block.
    prediction = Prediction(
        top_probabilities=[0.6, 0.5, 0.5, 0.5, 1],
        entropies=[2, 2, 1, 2, 0],
        margins=[0.1, 0.1, 0.1, 0.4, 1],
        sampled_tokens=[98] * 8,
        sampled_probabilities=[0.6, 0.1, 0.1, 0.5, 0.1, 0.1, 0.1, 0.1],
        num_seeds=2,
    )
    for index, name in enumerate(("top", "sampled", "entropy", "margin")):
        assert COMMIT_RULES[name].choose(prediction, 1, 1, 0.9, range(4)) == [index]


def test_every_commit_rule_can_be_named():
    assert tuple(COMMIT_RULES) == get_args(Settings.model_fields["commit_by"].annotation)


def test_equal_tokens_share_a_cached_row_only_on_one_cache():
    denoiser, started = set_up(max_tokens=4, block_length=4)
    trajectories = [Trajectory(index, index, started(1.0)) for index in range(3)]
    one, other = (KVCache.of_prefix(trajectories[0].state.tokens) for _ in range(2))
    for trajectory, cache in zip(trajectories, (one, one, other), strict=True):
        trajectory.state.cache = cache
    cached, fresh = (next(denoiser.step(trajectories, 1, look_ahead)) for look_ahead in (False, True))
    assert [(row.parent, row.seeds) for row in cached] == [(one, [0, 1]), (other, [2])]
    assert [(row.parent, row.seeds) for row in fresh] == [(None, [0, 1, 2])]


def test_trajectories_share_a_state_only_if_they_came_to_it_alike():
    denoiser, started = set_up(max_tokens=2, block_length=2, cache="exact")
    states = [*[started(1.0)] * 3, started(0.25)]
    trajectories = [Trajectory(index, index, state) for index, state in enumerate(states)]
    step = denoiser.step(trajectories, threshold=1, look_ahead=False)
    assert len(next(step)) == 1
    with pytest.raises(StopIteration):
        step.send([predicting([99, 100, 99, 99], [0.5], num_seeds=4)])
    first, other, twin, late = (trajectory.state for trajectory in trajectories)
    assert first is twin and other.settled.tolist() == [98, 100] and late.settled == first.settled
    assert [first.confidence(2) ** 2, late.confidence(2) ** 2] == pytest.approx([0.5, 0.125])

"""Decides when a step is sent before the last one's tokens are back, so that the device never waits.

Such a step names each token as the one that its slot sampled last. A sequence is at most one token ahead, so
every token before its chunk is known, which is all that prefix hashes and checkpoints need. If the awaited
token ends the sequence, the chunk after it writes to no cached page, and its result is dropped.
"""

from collections.abc import Mapping

from layerline_coordinator.scheduler.speculative_decoding import SpeculationDecision
from layerline_coordinator.scheduler.step_cost_model import StepCostModel
from layerline_coordinator.sequence.sequence import Sequence

# A sequence that must wait for its token gets into only every other step of those that are scheduled ahead.
# If more than this share must wait, all do.
_MAX_WAITING_SHARE = 1 / 8
# Beside the transit, a step that waited for the last one keeps the device idle for both hosts' work on it.
_HOST_SECONDS = 5e-4
_REMEMBERED_STEPS = 8


def suits(decoding: list[Sequence]) -> bool:
    """Returns whether few enough of the decoding sequences need their tokens on the host."""
    waiting = [s for s in decoding if not (s.slot and s.slot.feeds_itself)]
    return len(waiting) <= _MAX_WAITING_SHARE * len(decoding)


def candidates(decoding: list[Sequence]) -> list[Sequence]:
    """Returns the sequences that can be in a step while one other is in flight."""
    return [s for s in decoding if (s.may_run_ahead if s.num_samples_in_flight else s.may_sample)]


class SpeculationGain:
    """Weighs steps with draft tokens, each of which waits for the last, against steps that are sent ahead."""

    def __init__(self) -> None:
        self._mean = 1.0  # It is how many times faster speculation has lately promised to be.

    def pays(
        self, decisions: Mapping[Sequence, SpeculationDecision], num_sequences: int, costs: StepCostModel
    ) -> bool:
        """Returns whether the next step should wait, given what a step of so many sequences could carry now.

        A step that is sent ahead also forgoes the draft tokens that the awaited one would bring, so the
        recent gain counts as well.
        """
        if not num_sequences:
            return False
        num_tokens = num_sequences + sum(len(decision.draft_tokens) for decision in decisions.values())
        expected = num_sequences + sum(decision.expected_tokens for decision in decisions.values())
        rate = expected / (costs.trip.seconds(num_tokens) + _HOST_SECONDS)
        gain = rate * costs.stage.seconds(num_sequences) / num_sequences
        self._mean += (gain - self._mean) / _REMEMBERED_STEPS
        return max(gain, self._mean) > 1 or any(decision.num_to_draft for decision in decisions.values())

"""What ranking on a device sends there, and what it makes of a score that is not finite."""

from unittest.mock import patch

import numpy as np
import pytest

from kgtrain.config.spec import ScoreSpec
from kgtrain.core.errors import KgtrainError
from kgtrain.heads.link.device_scorer import TensorScorer
from kgtrain.heads.link.scorer import LinkScorer
from kgtrain.inference.ranks import NO_PAIRS, rank
from kgtrain.kernels.cuda.devices import Device
from tests.support import assert_close, random_tables, settings_for

SETTINGS, SOME, EVERY = settings_for("DistMult", gpu=(0,)), np.arange(3), np.arange(30)


def test_scores_take_their_candidates_from_the_devices_copy(device):
    spec, tables = ScoreSpec.of(SETTINGS.model), random_tables(SETTINGS)
    prepared = TensorScorer(spec, tables, SETTINGS.compute).prepare("tail", SOME, SOME)
    with patch.object(Device, "send", autospec=True, side_effect=Device.send) as send:
        found = prepared.scores(EVERY)
    assert [call.args[1].shape for call in send.call_args_list] == [EVERY.shape]
    assert_close(found, LinkScorer(spec, tables).prepare("tail", SOME, SOME).scores(EVERY))


def test_a_candidate_that_overflows_is_refused(device):
    tables = random_tables(SETTINGS)
    tables["entities"][29] = np.inf
    scorer = TensorScorer(ScoreSpec.of(SETTINGS.model), tables, SETTINGS.compute)
    with pytest.raises(KgtrainError, match="not finite"):
        rank(scorer.prepare("tail", SOME, SOME), SOME, SOME, NO_PAIRS, [EVERY], scorer.ties)

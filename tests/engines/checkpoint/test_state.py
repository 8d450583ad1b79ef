"""Which way the metric for the best model improves."""

import pytest

from engines import Settings
from engines.checkpoint.state import BestModelRule
from engines.objectives.classification import metrics

LOWER = ("loss", "perplexity", "mse", "mae")
BUILT_IN = {*LOWER, *metrics.SINGLE_LABEL, *metrics.MULTI_LABEL, *metrics.REGRESSION, "top5_accuracy"}


def sign_of(metric, **settings):
    return BestModelRule.of(Settings(metric_for_best_model=metric, **settings)).sign


@pytest.mark.parametrize("prefix", ["", "eval_", "eval_error_logs_", "eval_recall_notices_"])
def test_a_built_in_metric_has_its_direction_whatever_its_dataset_is_called(prefix):
    assert {name for name in BUILT_IN if sign_of(prefix + name) < 0} == set(LOWER)


@pytest.mark.parametrize("metric", ["error_rate", "wer", "CER", "brier_score", "ece", "rmse", "logloss", "loss/mean"])
def test_a_callers_loss_or_error_is_minimised_unless_the_settings_say_otherwise(metric):
    assert (sign_of(metric), sign_of(metric, greater_is_better=True)) == (-1, 1)


@pytest.mark.parametrize("metric", ["bleu", "exact_match", "answer", "power", "cancer", "piece", "error_detection_auc"])
def test_any_other_metric_is_maximised(metric):
    assert sign_of(metric) == 1

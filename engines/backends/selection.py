"""Chooses the strategy that the settings ask for."""

from engines.backends.data_parallel import DataParallelStrategy
from engines.backends.pipeline.strategy import PipelineStrategy
from engines.backends.sequence_parallel import SequenceParallelStrategy
from engines.backends.strategy import Strategy
from engines.backends.tensor_parallel.strategy import TensorParallelStrategy
from engines.settings import Settings


def strategy_for(settings: Settings) -> Strategy:
    if settings.pipeline_parallel_size > 1:
        return PipelineStrategy()
    if settings.tensor_parallel_size > 1:
        return TensorParallelStrategy()
    if settings.sequence_parallel_size > 1:
        return SequenceParallelStrategy()
    return DataParallelStrategy()

"""Metrics that are plain numbers on the event loop, and are read only when Prometheus scrapes."""

from collections.abc import Callable, Iterable, Mapping

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from .histogram import Histogram

PREFIX = "vergence:"
MODEL_LABEL = "model_name"

Reading = Callable[[], float | Mapping[str, float]]  # one value, or one for each value of a label


class Instruments(Collector):
    """Labels every sample with the model's name."""

    def __init__(self, model_name: str) -> None:
        self.model_name = model_name
        self._families: list[Callable[[], Metric]] = []

    def collect(self) -> Iterable[Metric]:
        return [family() for family in self._families]

    def counter(self, name: str, meaning: str, read: Reading, label: str | None = None) -> None:
        self._add(CounterMetricFamily, name, meaning, read, label)

    def gauge(self, name: str, meaning: str, read: Reading, label: str | None = None) -> None:
        self._add(GaugeMetricFamily, name, meaning, read, label)

    def histogram(self, name: str, meaning: str, histogram: Histogram) -> Histogram:
        def family() -> Metric:
            metric = HistogramMetricFamily(PREFIX + name, meaning, labels=[MODEL_LABEL])
            buckets = [(floatToGoString(bound), count) for bound, count in histogram.buckets()]
            metric.add_metric([self.model_name], buckets, histogram.sum)
            return metric

        self._families.append(family)
        return histogram

    def info(self, name: str, meaning: str, facts: Mapping[str, object]) -> None:
        def family() -> Metric:
            metric = GaugeMetricFamily(PREFIX + name, meaning, labels=[MODEL_LABEL, *facts])
            metric.add_metric([self.model_name, *map(str, facts.values())], 1)
            return metric

        self._families.append(family)

    def _add(
        self,
        kind: type[CounterMetricFamily | GaugeMetricFamily],
        name: str,
        meaning: str,
        read: Reading,
        label: str | None,
    ) -> None:
        def family() -> Metric:
            metric = kind(PREFIX + name, meaning, labels=[MODEL_LABEL, *filter(None, [label])])
            if isinstance(reading := read(), Mapping):
                for key, value in list(reading.items()):
                    metric.add_metric([self.model_name, key], value)
            else:
                metric.add_metric([self.model_name], reading)
            return metric

        self._families.append(family)

"""The replicas' figures, added up."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, fields

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from precast.runtime.request import EngineStats
from precast.server.cluster.messages import Report
from precast.server.metrics import COUNTERS


class ClusterStats:
    def __init__(self) -> None:
        self.reports: list[Report] = []
        self.resumptions = 0
        self._last: dict[str, EngineStats] = {}
        """The last figures of every replica ever seen, so that a total does not fall when one ends."""

    def update(self, reports: list[Report]) -> None:
        self.reports = reports
        self._last |= {report.replica: report.stats for report in reports}

    def stats(self) -> EngineStats:
        live, totals = {report.replica for report in self.reports}, Counter[str]()
        for replica, stats in self._last.items():
            totals.update({name: n for name, n in asdict(stats).items() if replica in live or name in COUNTERS})
        return EngineStats(**{field.name: totals[field.name] for field in fields(EngineStats)})

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("precast_replicas", "Replicas that answer.", len(self.reports))
        yield CounterMetricFamily("precast_resumptions", "Times that a request lost its replica.", self.resumptions)
        labels = ["replica", "node", "process"]
        load = GaugeMetricFamily("precast_replica_requests", "Answers running or waiting.", labels=labels)
        tokens = CounterMetricFamily("precast_replica_generated_tokens", "Tokens generated.", labels=labels)
        for report in self.reports:
            values = [report.replica, report.node, str(report.process)]
            load.add_metric(values, report.stats.running + report.stats.waiting)
            tokens.add_metric(values, report.stats.generated_tokens)
        yield from (load, tokens)

"""Reads runs, reports and rows from spools, and changes nothing."""

from canonrep.formats.metric_values import NON_FINITE, json_numbers, metric_prefix, values_of
from canonrep.reading.attempts import Share, id_of
from canonrep.reading.curves import Curve, Summary
from canonrep.reading.database import (
    connect,
    free_title,
    identifier,
    lasting_relation,
    literal,
    load_lines,
)
from canonrep.reading.digests import Digest, divergence_in, read_digest
from canonrep.reading.divergence import Divergence, divergence_of
from canonrep.reading.filters import Filter
from canonrep.reading.history import Abandoned, History, Stage
from canonrep.reading.listing import ListEntry, list_reports
from canonrep.reading.lookup import find_report
from canonrep.reading.losses import losses_of
from canonrep.reading.metric_names import (
    chosen_metrics,
    higher_is_better,
    is_counter,
    is_loss,
    metric_order,
)
from canonrep.reading.metric_table import FIXED_COLUMNS, MetricTable, Ranks, no_such_metric
from canonrep.reading.overview import Overview, overview_of
from canonrep.reading.reader import Place, Reader, RowBatch, by_ids
from canonrep.reading.report_index import ListedReport, ReportIndex, charge_test
from canonrep.reading.reports import UNKNOWN_LIMIT, Damage, Stored, from_bytes
from canonrep.reading.run_log import read_history

__all__ = [
    "FIXED_COLUMNS",
    "NON_FINITE",
    "UNKNOWN_LIMIT",
    "Abandoned",
    "Curve",
    "Damage",
    "Digest",
    "Divergence",
    "Filter",
    "History",
    "ListEntry",
    "ListedReport",
    "MetricTable",
    "Overview",
    "Place",
    "Ranks",
    "Reader",
    "ReportIndex",
    "RowBatch",
    "Share",
    "Stage",
    "Stored",
    "Summary",
    "by_ids",
    "charge_test",
    "chosen_metrics",
    "connect",
    "divergence_in",
    "divergence_of",
    "find_report",
    "free_title",
    "from_bytes",
    "higher_is_better",
    "id_of",
    "identifier",
    "is_counter",
    "is_loss",
    "json_numbers",
    "lasting_relation",
    "list_reports",
    "literal",
    "load_lines",
    "losses_of",
    "metric_order",
    "metric_prefix",
    "no_such_metric",
    "overview_of",
    "read_digest",
    "read_history",
    "values_of",
]

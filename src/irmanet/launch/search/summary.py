"""A search as the tables that close it, and that a report shows."""

from collections.abc import Sequence

from irmanet.launch.search.record import Search, Trial
from irmanet.launch.search.sampling import importances
from irmanet.reports.comparison.tables import SearchSummary, TextTable
from irmanet.terminal import as_typed

_SHOWN = 20


def summarise(search: Search, trials: Sequence[Trial]) -> SearchSummary:
    """Only the best trial's test figure is shown, since the others' would invite choosing by them."""
    keys, ranked = [dimension.key for dimension in search.command.dimensions], search.ranked(trials)
    listed = [*ranked, *(trial for trial in trials if trial.value is None)]
    rows = [
        [
            trial.run.path.name,
            *(trial.point.get(key, "") for key in keys),
            trial.status.lower() if trial.value is None else f"{trial.value:.4f}",
        ]
        for trial in listed[:_SHOWN]
    ]
    title = f"Search {search.home.name}: {len(ranked)} of {len(trials)} trials finished"
    note = f"{'Lower' if search.minimises else 'Higher'} is better."
    note += f" The other {len(listed) - _SHOWN} trials are left out." if listed[_SHOWN:] else ""
    tables = [TextTable(title, ["trial", *keys, search.metric], rows, note)]
    command = f"irmanet train --like {as_typed(ranked[0].run.path)}" if ranked else ""
    if ranked:
        tables.append(_best(search, ranked[0], command))
    if shares := importances(search, trials):
        rows = [[key, f"{share:.0%}"] for key, share in shares.items()]
        note = f"Optuna's PED-ANOVA on {len(ranked)} trials. It is rough with fewer than some dozens."
        tables.append(TextTable("Which settings mattered", ["setting", "importance"], rows, note))
    return SearchSummary(tables, command, shares)


def _best(search: Search, best: Trial, command: str) -> TextTable:
    metrics, on_test = search.metrics_of(best.run), f"test/{search.metric.rpartition('/')[2]}"
    figures = {name: f"{metrics[name]:.4f}" for name in (search.metric, on_test) if name in metrics}
    return TextTable(
        "The best trial, chosen on validation",
        ["trial", *figures],
        [[best.run.path.name, *figures.values()]],
        f"Train like it with: {command}",
    )

"""A tuning's summary tables. In a report, the best trial stands for the whole tuning."""

from collections.abc import Collection, Sequence
from pathlib import Path

from irmanet.core.terminal import as_typed
from irmanet.launch.tuning.record import Search, Trial
from irmanet.launch.tuning.sampling import importances
from irmanet.runs.comparison.results import RunResult
from irmanet.runs.comparison.tables import TextTable, TuningSummary

_SHOWN = 20


def summarise(search: Search, trials: Sequence[Trial]) -> TuningSummary:
    """Build a tuning's tables. Only the best trial shows a test metric, so nobody selects on test images."""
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
    return TuningSummary(tables, command, shares)


def _best(search: Search, best: Trial, command: str) -> TextTable:
    metrics, on_test = search.metrics_of(best.run), f"test/{search.metric.rpartition('/')[2]}"
    figures = {name: f"{metrics[name]:.4f}" for name in (search.metric, on_test) if name in metrics}
    return TextTable(
        "The best trial, chosen on validation",
        ["trial", *figures],
        [[best.run.path.name, *figures.values()]],
        f"Train like it with: {command}",
    )


def with_best_trials(
    runs: Sequence[RunResult], named: Collection[Path]
) -> tuple[list[RunResult], dict[Path, TuningSummary]]:
    """Drop each tuning's trials except the best and any ``named``. Also return the tunings' summaries."""
    kept = {run.folder.resolve(): run for run in runs}
    searches = {}
    requested = {folder.resolve() for folder in named}
    for home in dict.fromkeys(folder.parent for folder in kept if folder not in requested):
        if (search := Search.at(home)) and (trials := search.trials()):
            best = (search.ranked(trials) or trials)[0].run.path
            for folder in {trial.run.path for trial in trials} - requested - {best}:
                kept.pop(folder, None)
            if best in kept:  # A running tuning may have gone on since its folder was read.
                searches[kept[best].folder] = summarise(search, trials)
    return list(kept.values()), searches

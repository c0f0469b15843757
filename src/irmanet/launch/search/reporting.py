"""In a report, a search stands for its best trial, and brings its own tables."""

from collections.abc import Collection, Sequence
from pathlib import Path

from irmanet.launch.search.record import Search
from irmanet.launch.search.summary import summarise
from irmanet.reports.comparison.results import RunResult
from irmanet.reports.comparison.tables import SearchSummary


def with_best_trials(
    runs: Sequence[RunResult], named: Collection[Path]
) -> tuple[list[RunResult], dict[Path, SearchSummary]]:
    """The runs without a search's other trials, unless their own folders are ``named``, and the searches."""
    kept = {run.folder.resolve(): run for run in runs}
    searches = {}
    own = {folder.resolve() for folder in named}
    for home in dict.fromkeys(folder.parent for folder in kept if folder not in own):
        if (search := Search.at(home)) and (trials := search.trials()):
            best = (search.ranked(trials) or trials)[0].run.path
            for folder in {trial.run.path for trial in trials} - own - {best}:
                kept.pop(folder, None)
            if best in kept:  # A running search may have gone on since its folder was read.
                searches[kept[best].folder] = summarise(search, trials)
    return list(kept.values()), searches

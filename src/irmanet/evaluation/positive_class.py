"""The positive class (the finding) of a binary task, whose metrics replace the macro means."""

from collections.abc import Mapping, Sequence

from irmanet.errors import IrmanetError, first_few
from irmanet.evaluation.one_vs_rest import MACRO_MEANS, ClassFigures, macro_means
from irmanet.irma import Scheme
from irmanet.irma.schemes import positive_class

# Only a split scored for a positive class has this metric. Earlier releases stored only macro means.
PREVALENCE = "prevalence"
_MACRO = "macro_"


def require_positive_class(scheme: Scheme, classes: Sequence[str]) -> None:
    """Refuse a ``scheme.positive`` that is not one of exactly two classes."""
    if scheme.positive is None or positive_class(scheme, classes):
        return
    if scheme.is_multilabel:
        problem = "with scheme=multilabel, every label is a finding. Leave it out."
    elif len(classes) == 2:
        problem = f"the model's classes are {classes[0]!r} and {classes[1]!r}. Name one of them."
    else:
        problem = (
            f"a finding is one of two classes, and the model has {len(classes)} ({first_few(classes)}). "
            "Leave it out; classes.csv has the figures of each class."
        )
    raise IrmanetError(f"scheme.positive={scheme.positive}: {problem}")


def finding_metrics(finding: ClassFigures, classes: Sequence[ClassFigures]) -> dict[str, float]:
    """Return the positive class's metrics under the plain names, and the macro means as ``macro_*``."""
    figures = {name: getattr(finding, name) for name in MACRO_MEANS if finding.images or name != "f1"}
    return {
        **{name: value for name, value in figures.items() if value is not None},
        PREVALENCE: finding.images / (finding.images + finding.negatives),
        **{f"{_MACRO}{name}": value for name, value in macro_means(classes).items()},
    }


def is_of_finding(metrics: Mapping[str, float], name: str) -> bool:
    """Whether the split of the metric ``name``, such as ``test/f1``, was scored for a positive class."""
    return f"{name.rpartition('/')[0]}/{PREVALENCE}" in metrics


def as_macro_means(metrics: Mapping[str, float]) -> dict[str, float]:
    """Return a run's metrics as they would be without a positive class."""
    return {
        name.replace(f"/{_MACRO}", "/"): value
        for name, value in metrics.items()
        if not (is_of_finding(metrics, name) and name.rpartition("/")[2] in (*MACRO_MEANS, PREVALENCE))
    }


def describe_figures(positive: str | None) -> str:
    """Return a sentence that says whether the metrics are macro means or the positive class's."""
    whose = "macro means over the classes" if positive is None else f"those of the finding {positive!r}"
    return f"AUROC, average precision, F1, sensitivity and specificity are {whose}."

"""UNIFESP's single-label images with planted faults, and how many of them audit and its peers find."""

import re
from dataclasses import dataclass, field

import numpy as np
from PIL import Image, ImageOps

from benchmarks.measuring import irmanet
from benchmarks.transfer import no_radiographs
from irmanet.archive.curation.archive import Archive
from irmanet.core.files import read_csv, write_csv
from irmanet.data.label_table import read_label_table
from irmanet.data.readers.images import read_working_copy
from irmanet.launch.best_recipe import best_recipe

SHARE = 0.05  # Of the images, for each of wrong labels, copies and negatives.
TURNED = OUTLIERS = 12


@dataclass
class Faults:
    """By kind, the images' names; for copies, pairs of them. Found labels have the most suspect first."""

    label: list = field(default_factory=list)
    duplicate: list = field(default_factory=list)
    inverted: list = field(default_factory=list)
    turned: list = field(default_factory=list)
    outlier: list = field(default_factory=list)


def plant(records, folder, seed):
    """Write a table, and the changed images beside it."""
    random, planted = np.random.default_rng(seed), Faults()
    rows = [[str(record.path), record.labels["target"], record.patient] for record in records]
    parts, count = sorted({row[1] for row in rows}), round(SHARE * len(rows))
    wrong, copied, inverted, turned, _ = np.split(
        random.permutation(len(rows)), np.cumsum([count, count, count, TURNED])
    )
    folder.mkdir(parents=True, exist_ok=True)

    def saved(name, picture, **options):
        picture.save(folder / name, **options)
        return str(folder / name)

    def opened(at):
        return Image.fromarray(read_working_copy(records[at].path))

    for at in wrong:
        rows[at][1] = random.choice([part for part in parts if part != rows[at][1]])
        planted.label.append(rows[at][0])
    for number, at in enumerate(copied):  # A third each is resized, saved as JPEG, and turned too.
        picture = ImageOps.scale(opened(at), 1 if number % 3 == 1 else random.uniform(0.4, 0.8))
        picture = picture.rotate(90 * random.integers(1, 4) if number % 3 == 2 else 0, expand=True)
        name = saved(f"copy{at}.{'jpg' if number % 3 else 'png'}", picture, quality=70)
        rows.append([name, rows[at][1], f"copy{at}"])
        planted.duplicate.append(frozenset([name, rows[at][0]]))
    for at in inverted:
        rows[at][0] = saved(f"negative{at}.png", ImageOps.invert(opened(at)))
        planted.inverted.append(rows[at][0])
    for at in turned:
        rows[at][0] = saved(f"turned{at}.png", opened(at).rotate(90 * random.integers(1, 4), expand=True))
        planted.turned.append(rows[at][0])
    others = list(no_radiographs())
    for at in random.permutation(len(others))[:OUTLIERS]:
        planted.outlier.append(saved(f"other{at}.png", Image.fromarray(read_working_copy(others[at]))))
        rows.append([planted.outlier[-1], random.choice(parts), f"other{at}"])
    write_csv(folder / "labels.csv", ("image", "label", "patient"), rows)
    return planted


def by_audit(table, home):
    out, found = table.parent / "audit", Faults()
    irmanet("audit", table, "--out", out, "--output-root", home)
    for row in read_csv(out / "findings.csv"):
        is_pair = row["kind"] == "duplicate"
        getattr(found, row["kind"]).append(
            frozenset([row["image"], row["other"]]) if is_pair else row["image"]
        )
    return found


def by_cleanlab(table, home):
    """It computes no embeddings, so it gets irmanet's, and a logistic regression in folds by patient."""
    from cleanlab.outlier import OutOfDistribution
    from cleanlab.rank import get_label_quality_scores
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GroupKFold, cross_val_predict
    from sklearn.preprocessing import scale

    recipe = best_recipe(home)
    archive = Archive(read_label_table(table), recipe, [recipe.field_size])
    fields = archive.features(recipe.field_size, range(len(archive.records))).double().numpy()
    features, finals = scale(fields), fields[:, -archive.final_width :]
    names, patients = zip(*((record.id, record.patient) for record in archive.records), strict=True)
    _, labels = np.unique([record.labels["label"] for record in archive.records], return_inverse=True)
    probabilities = cross_val_predict(
        LogisticRegression(C=0.1),
        features,
        labels,
        groups=patients,
        cv=GroupKFold(10),
        method="predict_proba",
    )
    typicality = OutOfDistribution().fit_score(features=finals, verbose=False)
    return Faults(
        label=[names[at] for at in get_label_quality_scores(labels, probabilities).argsort()],
        outlier=[names[at] for at in typicality.argsort()[: 2 * OUTLIERS]],
    )


def by_cleanvision(table, _):
    """It has no kind for negatives or outliers, so any of its other flags but grayscale counts as both."""
    from cleanvision import Imagelab

    lab = Imagelab(filepaths=[row["image"] for row in read_csv(table)], verbose=False)
    lab.find_issues(n_jobs=1, verbose=False)
    sets = [own for kind in ("exact_duplicates", "near_duplicates") for own in lab.info[kind]["sets"]]
    flags = [
        name for name in lab.issues if name.startswith("is_") and not re.search("duplicates|grayscale", name)
    ]
    flagged = list(lab.issues.index[lab.issues[flags].any(axis=1)])
    pairs = [frozenset([one, other]) for own in sets for one in own for other in own if one < other]
    return Faults(duplicate=pairs, inverted=flagged, outlier=flagged)


def cells(planted, found):
    """Of each kind, the planted faults that were found, and in brackets the other findings."""
    for kind, faults in vars(planted).items():
        own = getattr(found, kind)[: 2 * len(faults) if kind == "label" else None]
        hits = len(set(faults) & set(own))
        yield f"{hits} of {len(faults)} ({len(own) - hits})" if own else "none"

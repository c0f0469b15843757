import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from irmanet.data.label_table import read_label_table
from irmanet.data.patients import UnknownPatientColumnError
from irmanet.errors import IrmanetError

PATIENTS = ["a", "a", "b", "c"]
OTHERS = ["x", "y", "y", "z"]
USED = [
    "patient",
    "Subject ID",
    "Patient Name",
    "PatientName",
    "Patient's Name",
    "patient_uid",
    "MRN",
    "case_id",
    "participant_id",
    "Patient #",
    "pat_id",
    "PID",
    "person_id",
    "medical record number",
    "Patienten-ID",
    "anon_patient_id",
    "anonPatientId",
    "subj",
    "Pt. No.",
    "ID_Paciente",
    "patient.id",
    "patient_hash",
    "N° patient",
    "Case No",
]
ASKED = [
    "study_id",
    "StudyInstanceUID",
    "exam_id",
    "AccessionNumber",
    "visit_id",
    "case",
    "name",
    "ID",
    "Surname",
    "patient_id_old",
    "(0010,0020) Patient ID",
    "dicom.PatientID",
    "patient_study_id",
    "hospital number",
    "patient_hospital_number",
]
ATTRIBUTES = [
    "Patient Age",
    "PatientSex",
    "PatientBirthDate",
    "patient_position",
    "PatientIdentityRemoved",
    "patient_covid",
    "DistanceSourceToPatient",
    "StudyDescription",
    "SOPClassUID",
    "class_id",
    "class_name",
    "inpatient",
    "Follow-up #",
]


def read(folder, columns, patient=None):
    with (folder / "labels.csv").open("w", encoding="utf-8", newline="") as file:
        images = [f"{number}.png" for number in range(4)]
        csv.writer(file).writerows([["image", *columns], *zip(images, *columns.values(), strict=True)])
    records = read_label_table(folder / "labels.csv", patient)
    return [record.patient for record in records], {label for r in records for label in r.labels.values()}


@pytest.mark.parametrize("name", USED)
def test_a_column_that_names_patients_is_used_and_is_never_a_label(tmp_path, name):
    assert read(tmp_path, {name: PATIENTS}) == (PATIENTS, set())
    assert read(tmp_path, {name: PATIENTS}, "none") == ([None] * 4, set())
    assert read(tmp_path, {name: PATIENTS, "Owner": OTHERS}, "owner") == (OTHERS, set())


@pytest.mark.parametrize("name", ASKED)
def test_a_column_that_may_name_patients_is_asked_about_if_it_repeats(tmp_path, name):
    with pytest.raises(UnknownPatientColumnError, match=r"data\.patient=COLUMN .* data\.patient=none"):
        read(tmp_path, {name: PATIENTS})
    assert read(tmp_path, {name: PATIENTS}, name) == (PATIENTS, set())
    assert read(tmp_path, {name: PATIENTS}, "none")[0] == [None] * 4
    assert read(tmp_path, {name: list("abcd")})[0] == [None] * 4


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_an_attribute_stays_a_label(tmp_path, name):
    assert read(tmp_path, {name: PATIENTS}) == ([None] * 4, set(PATIENTS))


@given(st.lists(st.sampled_from(USED[2:] + ASKED + ATTRIBUTES), unique=True), st.booleans())
def test_a_plain_patient_id_wins_over_any_other_columns(tmp_path_factory, others, first):
    plain, rest = {"PatientID": PATIENTS}, dict.fromkeys(others, OTHERS)
    assert read(tmp_path_factory.getbasetemp(), plain | rest if first else rest | plain)[0] == PATIENTS


@pytest.mark.parametrize(("weaker", "stronger"), [("Patient Name", "MRN"), ("case_id", "Patient Name")])
def test_an_id_wins_over_a_name_and_a_name_over_a_case(tmp_path, weaker, stronger):
    assert read(tmp_path, {weaker: OTHERS, stronger: PATIENTS}) == (PATIENTS, set())


def test_two_equally_likely_columns_are_asked_about(tmp_path):
    with pytest.raises(UnknownPatientColumnError, match="'mrn', 'pid'"):
        read(tmp_path, {"MRN": PATIENTS, "PID": OTHERS})


def test_a_placeholder_for_all_is_passed_over(tmp_path):
    assert read(tmp_path, {"PatientName": ["Anonymous"] * 4, "case_id": PATIENTS}) == (PATIENTS, set())


def test_a_gap_in_the_column_is_refused(tmp_path):
    with pytest.raises(IrmanetError, match="line 3: the column 'mrn' is empty"):
        read(tmp_path, {"MRN": ["a", "", "b", "c"]})


def test_a_chosen_column_is_spelt_loosely_and_a_missing_one_gets_suggestions(tmp_path):
    assert read(tmp_path, {"Owner Key": PATIENTS}, "OwnerKey")[0] == PATIENTS
    with pytest.raises(UnknownPatientColumnError, match=r"no column 'ownr'.* one of 'owner', 'mrn', or"):
        read(tmp_path, {"view": OTHERS, "owner": OTHERS, "MRN": PATIENTS}, "ownr")


def test_the_patient_is_found_among_a_real_tables_dicom_attributes(tmp_path, real_data):
    with (real_data / "unifesp" / "train_df.csv").open(encoding="utf-8") as file:
        header = next(csv.reader(file))
    assert read(tmp_path, dict.fromkeys(header, OTHERS) | {"PatientID": PATIENTS})[0] == PATIENTS
    attributes = [name for name in header if "Patient" in name and name not in ("PatientID", "PatientName")]
    assert read(tmp_path, dict.fromkeys(attributes, OTHERS))[0] == [None] * 4

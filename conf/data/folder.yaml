# @package _global_
defaults:
  - override /scheme: label

data:
  name: folder
  # A folder for each class, with or without train, val and test above. Or DICOM files in any folders,
  # with a header keyword as the label: scheme.column=BodyPartExamined.
  root: ???
  patient: null # null takes DICOM's PatientID, and none does not.
  skip_unreadable: false

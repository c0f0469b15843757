# @package _global_
defaults:
  - override /scheme: label

data:
  name: folder
  # A folder for each class, with or without train, val and test above. Or DICOM files in any folders,
  # with a header keyword as the label: scheme.column=BodyPartExamined.
  root: ???
  patient: null # null takes DICOM's PatientID, and none does not.
  patient_pattern: null # A regular expression whose first group, in an image's path, is the patient.
  exclude: null # Files to leave out besides masks, as in [*_old.png,drafts]. [] keeps even the masks.
  class_folders: false # true takes the folders for classes even if they look like patients.
  skip_unreadable: false
  unlabelled: null # A folder, table or list of images without labels, which experiment=best adapts to.
  group: null # The column of studies or patients, each of which also gets one prediction.

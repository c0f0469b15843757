name: table
file: ??? # CSV, TSV or xlsx with a column `image`, labels, and optionally `split` and `patient`.
patient: null # The column that names patients, or none. null finds it, or else takes DICOM's PatientID.
skip_unreadable: false

name: table
file: ??? # CSV, TSV, xlsx, JSON Lines or Parquet, with a row for each image or study.
image: image # The column with each image's path, file name or id, or each study's folder.
root: null # The folder that holds the images, at any depth. null is the table's.
split: null # The column that says train, val or test, a file that lists the test images, or none. null takes `split`.
patient: null # The column that names patients, or none. null finds it, or else takes DICOM's PatientID.
patient_pattern: null # A regular expression whose first group, in an image's path, is the patient.
encoding: null # The table's encoding, such as cp1250. null guesses it.
header: true # false numbers the columns of a table without a header: 1, 2, ...
skip_unreadable: false
unlabelled: null # A folder, table or list of images without labels, which experiment=best adapts to.
group: null # The column of studies or patients, each of which also gets one prediction.

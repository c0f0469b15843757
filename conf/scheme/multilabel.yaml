# Any number of labels for an image. Give either `columns` or `column`.
name: multilabel
columns: null # A yes-or-no column for each label, as in [Edema,Fracture]. An empty cell or -1 is unknown.
column: null # One column whose cells list the labels,
separator: "|" # parted by this.

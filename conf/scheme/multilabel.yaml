# Any number of labels for an image. Give either `columns` or `column`.
name: multilabel
columns: null # A yes-or-no column for each label, as in [Edema,Fracture]. -1 is unknown.
column: null # One column whose cells list the labels,
separator: "|" # parted by this.
empty: null # What an empty cell means: negative or unknown. null asks, unless the table makes it plain.
threshold: null # The operating point, which validation chooses: youden, sensitivity:0.9, specificity:0.9, or a probability.

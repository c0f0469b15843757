# Any column of the label table.
name: column
column: ???
whole_cells: false # Whether a cell that looks like a list, as `13 20` beside `13` and `20`, is one class.
positive: null # With two classes, the one that is the finding. `1`, `yes` and `true` need no naming.
threshold: null # The operating point, which validation chooses: youden, sensitivity:0.9, specificity:0.9, or a probability.

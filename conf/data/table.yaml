name: table
file: ??? # CSV, TSV or xlsx with a column `image`, labels, and optionally `split` and `patient`.
skip_unreadable: false

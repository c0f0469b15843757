# Any column of the label table.
name: column
column: ???

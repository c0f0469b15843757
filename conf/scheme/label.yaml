# The column `label`, which for data=folder is the name of the class folder.
defaults:
  - column

column: label

# The 57 classes of ImageCLEF 2005.
name: irma2005
column: 05_class

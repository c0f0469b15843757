# The 116 classes of ImageCLEF 2006.
name: irma2006
column: 06_class

name: irma
root: ??? # The folder that IRMA 2009 was unpacked into.
skip_unreadable: false

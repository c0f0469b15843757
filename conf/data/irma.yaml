name: irma
root: ??? # The folder that IRMA 2009 was unpacked into.
skip_unreadable: false
unlabelled: null # A folder, table or list of images without labels, which experiment=best adapts to.

"""DICOM files: their pixels as a viewer shows them, and the few header values that irmanet uses."""

"""The parts of ``experiment=best``, which classifies a frozen backbone's features by prototypes.

``embedding`` is the model and ``prototypes`` its classifier. ``upright`` corrects rotated and inverted
images, and ``adaptation`` learns from unlabelled ones. ``irmanet.methods.discriminant`` fits them all.
``earlier`` and ``packing`` only predict with the models of earlier releases.
"""

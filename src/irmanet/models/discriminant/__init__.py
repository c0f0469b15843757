"""The parts of ``experiment=best``, which classifies a frozen backbone's features by prototypes.

``embedding`` is the model and ``prototypes`` its classifier. ``upright`` corrects rotated and inverted
images, and ``packing`` makes DINOv2 faster. ``irmanet.methods.discriminant`` fits them all.
"""

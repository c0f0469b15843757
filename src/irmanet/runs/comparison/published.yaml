# Figures of the two papers on the official ImageCLEF 2009 split.

# Percent correct, from Tables 1 to 3 of "Annotation of enhanced radiographs" (PLOS ONE).
accuracy:
  forest:
    padded: { technical: 97.98, directional: 63.57, anatomical: 53.35, biological: 92.21, irma: 48.67 }
    padded_layered: { technical: 97.52, directional: 62.47, anatomical: 51.15, biological: 92.32, irma: 47.98 }
    layered: { technical: 98.09, directional: 63.05, anatomical: 54.39, biological: 91.40, irma: 48.96 }
    clahe: { technical: 97.69, directional: 60.68, anatomical: 50.46, biological: 91.97, irma: 45.84 }
    nlmeans: { technical: 97.58, directional: 61.89, anatomical: 49.42, biological: 91.22, irma: 45.09 }
    original: { technical: 97.00, directional: 61.64, anatomical: 51.15, biological: 90.76, irma: 47.11 }
  inception_v3:
    padded: { technical: 99.21, directional: 76.61, anatomical: 60.33, biological: 96.39, irma: 46.39 }
    padded_layered: { technical: 99.06, directional: 79.11, anatomical: 56.67, biological: 95.78, irma: 47.00 }
    layered: { technical: 98.83, directional: 74.33, anatomical: 50.22, biological: 93.78, irma: 39.77 }
    clahe: { technical: 98.61, directional: 71.72, anatomical: 45.77, biological: 93.61, irma: 39.44 }
    nlmeans: { technical: 96.78, directional: 69.33, anatomical: 43.06, biological: 95.22, irma: 40.44 }
    original: { technical: 97.89, directional: 70.00, anatomical: 44.33, biological: 91.50, irma: 39.33 }
  inception_resnet_v2:
    padded: { technical: 99.22, directional: 78.50, anatomical: 57.89, biological: 96.78, irma: 51.22 }
    padded_layered: { technical: 99.28, directional: 75.72, anatomical: 59.83, biological: 89.22, irma: 49.83 }
    layered: { technical: 98.67, directional: 77.61, anatomical: 53.44, biological: 92.83, irma: 49.31 }
    clahe: { technical: 98.06, directional: 76.11, anatomical: 51.22, biological: 95.56, irma: 43.33 }
    nlmeans: { technical: 97.00, directional: 70.89, anatomical: 49.44, biological: 94.61, irma: 42.00 }
    original: { technical: 97.33, directional: 73.88, anatomical: 49.94, biological: 94.67, irma: 42.67 }

# Total IRMA error by image size, from Table I of "Learning Autoencoded Radon Projections" (arXiv 1710.01247).
retrieval error:
  autoencoder:
    radon8: { "32": 345, "64": 332, "128": 325, "256": 317 }
    radon10: { "32": 341, "64": 332, "128": 323, "256": 316 }
    radon16: { "32": 335, "64": 330, "128": 323, "256": 313 }
    radon20: { "32": 340, "64": 328, "128": 320, "256": 314 }
    hog4: { "32": 410, "64": 329, "128": 332, "256": 336 }
    hog8: { "32": 408, "64": 326, "128": 329, "256": 333 }
    hog10: { "32": 408, "64": 328, "128": 335, "256": 341 }
    hog16: { "32": 405, "64": 331, "128": 335, "256": 350 }
    raw25: { "32": 351, "64": 349, "128": 349, "256": 351 }
    raw50: { "32": 354, "64": 353, "128": 350, "256": 356 }

headlines:
  - [Annotation paper, "Inception-ResNet-v2, padded", exact codes, 51.22%, --measure accuracy]
  - [Radon paper, "autoencoder, 16 projections at 256 px", total retrieval error, "313.17", --measure retrieval_error]
  - [Cited by the Radon paper, Camlica et al., "total error; the paper does not say of what kind", "146.55", "-"]

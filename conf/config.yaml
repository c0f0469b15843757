# Later entries win, so a model can adjust the trainer and an experiment can adjust anything.
defaults:
  - _self_
  - scheme: irma
  - data: demo
  - input: padded_layered
  - recipe: default
  - model: inception_v3
  - features: radon
  - trainer: default
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0 # Weights, batches and augmentation. The split has its own.
output_root: outputs # Runs, the MLflow store and the cache.
code_table: null # The official IRMA code table, for the terms of codes outside the ImageCLEF labels.
# Whether large JPEG and JPEG 2000 images are decoded at a reduced size, which is faster. The model keeps this.
read_reduced: true

# most_likely; least_error, the code of least expected IRMA error; or wildcards, which may also say `*`.
decode: most_likely
# How common the classes will be in use: as in `training`, or `uniform`, which also validates with all
# classes weighted equally. null leaves the model's own class prior as it is.
prior: null
sampling: shuffled # Or balanced, which draws every class equally often.

split:
  validation: 0.1 # Share of the training images; 0 trains on all.
  test: 0.2 # Only for data that names no test images; 0 tests on none.
  train_fraction: 1.0 # Share of the training patients to use. A smaller share lies within a larger one.
  folds: 1 # More than one cross-validates, instead of holding out `validation`.
  refit: false # Whether the folds only calibrate a last model, which is trained on all their images.
  seed: 0

augment:
  rotation: 8 # Degrees.
  shift: 0.05
  zoom: 0.1
  brightness: 0.0
  contrast: 0.0
  saturation: 0.0
  crop: 0.0 # The most of the area that is cut away.
  flip: false # IRMA codes tell left from right.
  extra: [] # Further steps, each a `_target_` such as one of kornia's.

retrieval:
  top_classes: 5 # Images of the most probable classes come first; null treats all alike.
  weighted: true # Divide a distance by 1 + the probability of the image's class.
  distance: cosine

trainer:
  max_epochs: 10
  max_steps: null # If set, counts instead of max_epochs.

tracking:
  experiment: irmanet
  upload_pictures: false # Whether pictures of radiographs may go to an MLflow server.
  upload_names: false # The same for images' names and paths, which often hold patients' names.

hydra:
  # Empty: a new folder below output_root, in which a sweep's jobs are named after what was swept.
  run:
    dir: ""
  sweep:
    dir: ""
    subdir: ""
  output_subdir: null
  job:
    name: irmanet # Any other also names the run.
  help:
    template: |
      usage: irmanet train [-m] [--like RUN] [--config-dir DIR] [--trust PACKAGE] [OVERRIDE ...]

      Train, test and save a model. With -m, sweep over comma-separated values:

        irmanet train -m experiment=quick scheme=anatomical,irma

      With --like, start from a run's config instead of the defaults.

      Choose with group=option:

      $APP_CONFIG_GROUPS
      Change any of these with key=value:

      $CONFIG
      Hydra's own flags: irmanet train --hydra-help

# @package _global_
model:
  method: finetuning
  name: resnet18.a1_in1k # Any of timm.list_models(), with or without a tag; hf-hub:REPO; or local-dir:DIR.
  pretrained: true
  args: {} # For timm.create_model, as in model.args.drop_path_rate=0.1.
  backbone: null # A `_target_` of your own, which counts instead of name.
  init: null # A run or a file of weights to start from.
  allow_overlap: false # Whether that run may have seen the test and validation images.
  module: null # A `_target_` for your subclass of Classifier or MLPHead: see docs/how-to/lightning.md.

input:
  size: null # The size that the network was pretrained on.

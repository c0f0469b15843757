# The length of training, max_epochs and max_steps, comes from the recipe or the model.
limit_train_batches: null
gradient_clip_val: null
accelerator: auto # cpu or gpu
devices: 1 # More than one trains with DDP; auto takes every GPU.
precision: auto # bf16-mixed where the hardware gains from it, else 32-true.
compile: null # A mode of torch.compile: default, reduce-overhead or max-autotune.
checkpoint_seconds: 120 # Between checkpoints within an epoch.

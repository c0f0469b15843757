# The length of training, max_epochs and max_steps, comes from the recipe or the model.
# Lightning's other Trainer flags go here too: see docs/how-to/own-parts.md.
patience: null # Stop fine-tuning after this many validations without a better value of monitor.
keep: last # Or best: end on the weights with the best value of monitor.
monitor: val_loss # Or val_accuracy, val_auroc, val_irma_error_mean, or any name that is logged. Pruning goes by it too.
monitor_mode: null # min or max, for a value of your own that is no torchmetric.
accumulate_grad_batches: 1
overfit_batches: 0
limit_train_batches: null
gradient_clip_val: null
accelerator: auto # cpu or gpu
devices: 1 # More than one trains with DDP; auto takes every GPU.
num_nodes: 1 # Machines, each with that many devices. torchrun or the Slurm launcher starts them.
precision: auto # bf16-mixed where the hardware gains from it, else 32-true, which also predicts in float32.
compile: null # A mode of torch.compile: default, reduce-overhead or max-autotune.
checkpoint_seconds: 120 # Between checkpoints within an epoch.
callbacks: {} # By name, each a `_target_` and perhaps `_stages_`: see docs/how-to/callbacks.md.
loggers: {} # Likewise. MLflow needs none.

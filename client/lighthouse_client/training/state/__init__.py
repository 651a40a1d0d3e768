"""The training state as a tree of tensors: capturing, describing, digesting and restoring it."""

"""The lean settings under which the training workloads run each trainer."""


def plain_arguments(folder, **arguments):
    """Return `TrainingArguments` that Orchestra and Transformers both take."""
    return {
        "output_dir": str(folder),
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "logging_strategy": "no",
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": "none",
        "use_cpu": True,
        "dataloader_pin_memory": False,
    } | arguments


def transformers_arguments(folder, **arguments):
    from transformers import TrainingArguments

    # Both features cost time in every step, and no workload needs them.
    lean = {"logging_nan_inf_filter": False, "remove_unused_columns": False}
    return TrainingArguments(**plain_arguments(folder, **lean, **arguments))


def lightning_trainer(folder, **arguments):
    import lightning

    return lightning.Trainer(
        default_root_dir=folder,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **arguments,
    )


def require_journal(folder, steps):
    """Fail unless Orchestra has recorded every step of the run in *folder*."""
    import orchestra

    recorded = orchestra.Run(folder).state(steps).global_step
    if recorded != steps:
        raise RuntimeError(f"The journal has {recorded} steps, not {steps}.")

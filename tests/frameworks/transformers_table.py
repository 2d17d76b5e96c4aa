"""The stock Trainer's arguments and callbacks, each with the rows that try it or the reason why none does.

A row's keys are arguments of `TrainingArguments` or of `Trainer`. The latter name a function of `table_jobs`, which
builds the value. A job has three epochs of five updates.
"""

EVALUATED = {"eval_strategy": "steps", "eval_steps": 2}
BEST = {**EVALUATED, "save_steps": 2, "load_best_model_at_end": True, "compute_metrics": "score"}
BEST |= {"metric_for_best_model": "score", "greater_is_better": False}
BY_EPOCH = {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_strategy": "epoch"}
TWO = {"world_size": 2, "per_device_train_batch_size": 2}

ROWS = {
    "defaults": {},
    "early stopping": {**BEST, "callbacks": "early_stopping", "save_total_limit": 1},
    "by epoch": {**BEST, **BY_EPOCH, "eval_on_start": True, "disable_tqdm": False},
    "own state": {"callbacks": "counting", "kind": "Counting", "gradient_accumulation_steps": 3, "max_steps": 12},
    "auto batch": {"auto_find_batch_size": True, "kind": "Tight", "per_device_train_batch_size": 5},
    "weights only": {**BEST, "save_only_model": True},
    "folders": {**BEST, "folders": True, "save_total_limit": 2},
    "adalora": {"model": "adalora", "callbacks": "allocating"},
    # The rows above are the sample.
    "early stopping by epoch": {**BEST, **BY_EPOCH, "callbacks": "impatient", "num_train_epochs": 5},
    "restored callbacks": {**BEST, "callbacks": "early_stopping", "restore_callback_states_from_checkpoint": True},
    "stopped epochs": {"callbacks": "stopping_epochs", "num_train_epochs": 6},
    "average in a callback": {"callbacks": "averaging"},
    "only the best": {**BEST, "save_strategy": "best"},
    "best between saves": {**BEST, "save_steps": 6},
    "plateau": {**BEST, "lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 1}},
    "greedy": {**BEST, "lr_scheduler_type": "greedy", "lr_scheduler_kwargs": {"patience": 1}},
    "restarts": {"lr_scheduler_type": "cosine_with_restarts", "warmup_steps": 0.2},
    "part of an epoch": {"num_train_epochs": 2.5, "warmup_steps": 3},
    "accumulation": {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2, "max_grad_norm": 0.1},
    "adam": {"optim": "adamw_torch", "weight_decay": 0.1, "adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-6},
    "adafactor": {"optim": "adafactor"},
    "adagrad": {"optim": "adagrad"},
    "sgd": {"optim": "sgd", "optim_args": "momentum=0.9", "learning_rate": 0.1},
    "given optimizers": {"optimizers": "given_optimizers"},
    "optimizer class": {"optimizer_cls_and_kwargs": "rmsprop"},
    "bf16": {"bf16": True},
    "losses": {"label_smoothing_factor": 0.1, "neftune_noise_alpha": 5.0, "use_cache": True},
    "own loss": {"compute_loss_func": "own_loss", "label_names": ["labels"]},
    "recomputed": {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": False}},
    "model_init": {"model_init": "new_model", "seed": 3, "data_seed": 4, "full_determinism": True},
    "lora": {**BEST, "model": "lora"},
    "logs": {"logging_steps": 4, "logging_first_step": True, "logging_nan_inf_filter": False},
    "tokens": {"include_num_input_tokens_seen": "all", "processing_class": "tokenizer"},
    "evaluation": {**EVALUATED, "eval_delay": 6, "per_device_eval_batch_size": 3, "prediction_loss_only": True},
    "metrics": {**BEST, "eval_do_concat_batches": False, "eval_accumulation_steps": 1, "include_for_metrics": ["loss"]},
    "masking": {"data_collator": "masking", "remove_unused_columns": False},
    "workers": {"data_collator": "masking", "dataloader_num_workers": 2, "dataloader_prefetch_factor": 1},
    "persistent": {**EVALUATED, "dataloader_num_workers": 1, "dataloader_persistent_workers": True},
    "dropped": {"dataloader_drop_last": True, "per_device_train_batch_size": 3, "num_train_epochs": 2},
    "by length": {"train_sampling_strategy": "group_by_length"},
    "in order": {"train_sampling_strategy": "sequential"},
    "stream": {"train_dataset": "stream", "max_steps": 14},
    "unseeded": {"accelerator_config": {"use_seedable_sampler": False}},
    "jit": {"enable_jit_checkpoint": True},
    "ddp": {**BEST, **TWO, "ddp_backend": "gloo", "ddp_find_unused_parameters": False, "ddp_bucket_cap_mb": 1},
    "ddp, own state": {**TWO, "callbacks": "counting", "kind": "Counting", "ddp_broadcast_buffers": False},
    "ddp, split": {"world_size": 2, "accelerator_config": {"split_batches": True}, "save_on_each_node": True},
    "ddp, static": {**TWO, "ddp_static_graph": True, "average_tokens_across_devices": False},
}
SAMPLE = list(ROWS)[: list(ROWS).index("adalora") + 1]

NOT_IN_A_ROW = {
    "every row sets it": "output_dir use_cpu report_to args eval_dataset",
    "it changes how a step is computed, and leaves no state": """
        tf32 bf16_full_eval fp16_full_eval gradient_checkpointing gradient_checkpointing_kwargs torch_compile
        torch_compile_backend torch_compile_mode use_liger_kernel liger_kernel_config torch_empty_cache_steps debug
        eval_use_gather_object batch_eval_metrics preprocess_logits_for_metrics length_column_name dataloader_pin_memory
        dataloader_multiprocessing_context ddp_timeout local_rank""",
    "it changes only what is shown": """
        log_on_each_node log_level log_level_replica run_name project trackio_space_id trackio_bucket_id
        trackio_static_space_id skip_memory_metrics""",
    "only the script reads it": "do_train do_eval do_predict resume_from_checkpoint",
    "test_hub.py tries it": """
        push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision""",
    "tests/gpu and test_deepspeed.py try it": "fp16 fsdp fsdp_config deepspeed",
    "the docs list it as not exact, and the job says so": "ignore_data_skip dataloader_in_order optim_target_modules",
    "it needs several GPUs and has not been tried": "parallelism_config",
}
CALLBACKS = {
    "DefaultFlowCallback": "defaults",
    "PrinterCallback": "defaults",
    "ProgressCallback": "by epoch",
    "EarlyStoppingCallback": "early stopping",
}

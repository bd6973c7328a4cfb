"""What a loop written by hand is taken to do."""

from vramfit.trainers.record import FsdpRules, Trainer

TRAINER = Trainer(
    name="manual",
    title="Your own loop",
    objectives=("sft", "dpo"),
    one_process=lambda behaviours: ("split", "dp"),
    own_options=("context_parallel",),
    optimizations=("loss", "checkpointing", "lora_kernels", "tiled_mlp", "activation_offload"),
    mlp_tile_tokens=lambda spec: spec.model_dim,  # Liger's apply_tiled_mlp
    bare_loop=True,
    set_defaults=lambda draft: draft.default(keep_logits=True),
    turns_cache_off=lambda behaviours: False,
    fsdp=FsdpRules(shards_by_itself=True, places_model=True, wraps_reference_by_layer=True),
)

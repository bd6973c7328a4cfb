# axolotl train axolotl.yaml
base_model: meta-llama/Llama-3.1-8B
datasets:
  - path: tatsu-lab/alpaca
    type: alpaca
val_set_size: 0.05
evals_per_epoch: 2

adapter: lora
lora_r: 64
lora_alpha: 128
lora_target_linear: true

sequence_len: 4096
micro_batch_size: 4
gradient_accumulation_steps: 2
learning_rate: 2e-4
